// A FUSE file system that stands in for a network one: slow_fs STORE CONTROL MOUNT_POINT
//
// It passes everything on to STORE, slowly, and each write in pieces, so that a reader of STORE sees torn pages.
// While CONTROL/stall exists nothing is answered, and while CONTROL/refuse exists nothing is created or written.
#define _GNU_SOURCE
#define FUSE_USE_VERSION 31
#include <dirent.h>
#include <errno.h>
#include <fuse.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>

static int store, control;

static const char* reach(const char* path) {
  usleep(1000);
  while (faccessat(control, "stall", F_OK, 0) == 0) usleep(10000);
  return path == NULL || path[1] == '\0' ? "." : path + 1;
}

static int refuses(void) { return faccessat(control, "refuse", F_OK, 0) == 0; }
static int answer(long result) { return result < 0 ? -errno : (int)result; }

// NOLINTBEGIN(misc-unused-parameters): FUSE sets these signatures.
static void* on_init(struct fuse_conn_info* connection, struct fuse_config* config) {
  config->entry_timeout = config->attr_timeout = config->negative_timeout = 0;
  config->hard_remove = config->nullpath_ok = config->direct_io = 1;
  return NULL;
}

static int on_getattr(const char* path, struct stat* status, struct fuse_file_info* file) {
  const char* name = reach(path);
  return answer(file != NULL ? fstat(file->fh, status) : fstatat(store, name, status, AT_SYMLINK_NOFOLLOW));
}

static int on_create(const char* path, mode_t mode, struct fuse_file_info* file) {
  const char* name = reach(path);
  if ((file->flags & O_CREAT) != 0 && refuses()) return -EROFS;
  const int opened = openat(store, name, file->flags, mode);
  file->fh = opened;
  return opened < 0 ? -errno : 0;
}

static int on_open(const char* path, struct fuse_file_info* file) { return on_create(path, 0, file); }
static int on_release(const char* path, struct fuse_file_info* file) { return answer(close(file->fh)); }

static int on_readdir(const char* path, void* buffer, fuse_fill_dir_t fill, off_t offset, struct fuse_file_info* file,
                      enum fuse_readdir_flags flags) {
  reach(path);
  DIR* folder = fdopendir(openat(file->fh, ".", O_RDONLY));
  if (folder == NULL) return -errno;
  for (const struct dirent* entry; (entry = readdir(folder)) != NULL;) fill(buffer, entry->d_name, NULL, 0, 0);
  return answer(closedir(folder));
}

static int on_read(const char* path, char* buffer, size_t size, off_t offset, struct fuse_file_info* file) {
  reach(path);
  return answer(pread(file->fh, buffer, size, offset));
}

static int on_write(const char* path, const char* bytes, size_t size, off_t offset, struct fuse_file_info* file) {
  reach(path);
  if (refuses()) return -EROFS;
  // The start of each page comes first, which promises records that are not there yet.
  for (size_t done = 0; done < size; done += 4096) {
    if (pwrite(file->fh, bytes + done, size - done < 100 ? size - done : 100, offset + done) < 0) return -errno;
  }
  usleep(20000);
  return answer(pwrite(file->fh, bytes, size, offset));
}

static int on_truncate(const char* path, off_t size, struct fuse_file_info* file) {
  reach(path);
  return file != NULL ? answer(ftruncate(file->fh, size)) : -ENOSYS;
}

static int on_chmod(const char* path, mode_t mode, struct fuse_file_info* file) {
  const char* name = reach(path);
  return answer(file != NULL ? fchmod(file->fh, mode) : fchmodat(store, name, mode, 0));
}

// Like NFS, it cannot refuse to replace.
static int on_rename(const char* from, const char* to, unsigned flags) {
  return flags != 0 ? -EINVAL : answer(renameat(store, reach(from), store, reach(to)));
}

static int on_link(const char* from, const char* to) { return answer(linkat(store, reach(from), store, reach(to), 0)); }
static int on_unlink(const char* path) { return answer(unlinkat(store, reach(path), 0)); }
static int on_mkdir(const char* path, mode_t mode) { return answer(mkdirat(store, reach(path), mode)); }
static int on_statfs(const char* path, struct statvfs* space) { return reach(path), answer(fstatvfs(store, space)); }
static int on_flush(const char* path, struct fuse_file_info* file) { return reach(path), 0; }
static int on_fsync(const char* path, int data_only, struct fuse_file_info* file) { return on_flush(path, file); }
// NOLINTEND(misc-unused-parameters)

int main(int count, char** arguments) {
  static const struct fuse_operations operations = {.init = on_init,
                                                    .getattr = on_getattr,
                                                    .create = on_create,
                                                    .open = on_open,
                                                    .opendir = on_open,
                                                    .release = on_release,
                                                    .releasedir = on_release,
                                                    .readdir = on_readdir,
                                                    .read = on_read,
                                                    .write = on_write,
                                                    .truncate = on_truncate,
                                                    .chmod = on_chmod,
                                                    .rename = on_rename,
                                                    .link = on_link,
                                                    .unlink = on_unlink,
                                                    .mkdir = on_mkdir,
                                                    .statfs = on_statfs,
                                                    .flush = on_flush,
                                                    .fsync = on_fsync};
  if (count != 4) return 2;
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  store = open(arguments[1], O_RDONLY | O_DIRECTORY);
  control = open(arguments[2], O_RDONLY | O_DIRECTORY);
  char* options[] = {arguments[0], "-f", arguments[3], NULL};
  return fuse_main(3, options, &operations, NULL);
}
