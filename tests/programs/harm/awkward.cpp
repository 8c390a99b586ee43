// Legal things that a job may do around its CUDA calls: awkward SCENARIO. It prints all that it can observe, which must
// be the same with and without the shim.
#include <cuda_runtime_api.h>
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <thread>
#include <vector>

extern "C" void launch_numbered(unsigned thread, unsigned number, float* values, cudaStream_t stream);

namespace {

constexpr int kErrno = 77;
const char* self;

// A failed fork gives -1, which kill() takes to mean every process.
pid_t checked_fork() {
  const pid_t child = fork();
  if (child < 0) perror("fork"), abort();
  return child;
}

float* allocate(size_t size = 4096) {
  void* memory = nullptr;
  cudaMalloc(&memory, size);
  return static_cast<float*>(memory);
}

// A call that succeeds and one that fails. The stand-ins may change errno as they start, so the second round counts.
void work(const char* label) {
  float* values = allocate();
  launch_numbered(1, 1, values, nullptr);
  errno = kErrno;
  launch_numbered(1, 2, values, nullptr);
  const int failed = cudaSetDevice(99);
  const int error = errno, last = cudaGetLastError();
  printf("%s: failed %d, errno %d, last error %d then %d\n", label, failed, error, last, cudaGetLastError());
}

int count_entries(const char* path) {
  int count = 0;
  DIR* folder = opendir(path);
  while (readdir(folder) != nullptr) ++count;
  closedir(folder);
  return count - 2;
}

void print_process_state() {
  sigset_t blocked, pending;
  sigprocmask(SIG_BLOCK, nullptr, &blocked);
  sigpending(&pending);
  for (int signal = 1; signal < NSIG; ++signal) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    const char kind = action.sa_handler == SIG_DFL ? 'd' : action.sa_handler == SIG_IGN ? 'i' : 'h';
    printf("%c%d%d", kind, sigismember(&blocked, signal), sigismember(&pending, signal));
  }
  int cancellation = 0;
  pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, &cancellation);
  const int child = waitpid(-1, nullptr, WNOHANG);
  printf("\nchild %d, errno %d, cancellation %d, umask %o, ", child, errno, cancellation, umask(022));
  printf("%d descriptors, dlerror %d\n", count_entries("/proc/self/fd"), dlerror() != nullptr);
}

int wait_for(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

void* load(const char* name, int flags) {
  return dlopen((std::string(getenv("PROGRAMS")) + "/lib" + name + ".so").c_str(), flags);
}

template <class... Arguments>
int call(void* library, const char* name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...);
}

void plain() {
  sigset_t child;
  sigemptyset(&child);
  sigaddset(&child, SIGCHLD);
  sigprocmask(SIG_BLOCK, &child, nullptr);
  work("plain");
  printf("%d threads\n", count_entries("/proc/self/task"));
}

// The other threads keep the shim inside the loader's lock, which glibc does not release in a child.
void fork_from_threads() {
  float* values = allocate();
  launch_numbered(1, 1, values, nullptr);
  std::atomic<bool> stop = false;
  std::thread launcher([&] {
    while (!stop) launch_numbered(2, 1, values, nullptr);
  });
  std::vector<void*> handles(2'000'000);
  for (void*& handle : handles) handle = dlopen(nullptr, RTLD_LAZY);
  std::thread closer([&] {
    for (size_t i = 0; i < handles.size() && !stop; ++i) dlclose(handles[i]);
  });
  int failures = 0;
  for (int i = 0; i < 200 && failures == 0; ++i) {
    const pid_t child = checked_fork();
    if (child == 0) {
      alarm(60);
      _exit(load("next_user", RTLD_NOW) == nullptr);
    }
    failures += wait_for(child) != 0;
  }
  stop = true;
  launcher.join();
  closer.join();
  printf("%d children failed\n", failures);
}

void fork_then_cuda() {
  for (const char* label : {"child before the start", "child after it"}) {
    const pid_t child = checked_fork();
    if (child == 0) work(label), _exit(3);
    printf("status %d\n", wait_for(child));
    work("parent");
  }
}

void use_vfork() {
  work("before");
  for (const char* program : {"/bin/true", "/absent"}) {
    const pid_t child = vfork();  // NOLINT(clang-analyzer-security.insecureAPI.vfork)
    if (child == 0) execl(program, program, nullptr), _exit(9);
    printf("status %d\n", wait_for(child));
  }
  work("after");
}

void use_exec() {
  work("before");
  execl(self, self, "plain", nullptr);
}

void reuse_descriptors() {
  for (const char* label : {"before the start", "after it"}) {
    for (int number = 3; number < 1024; ++number) close(number);
    close(STDIN_FILENO);
    int files[8];
    for (int& file : files) file = open(".", O_TMPFILE | O_RDWR, 0600);
    work(label);
    for (const int file : files) printf("%d:%ld ", file, lseek(file, 0, SEEK_END));
  }
}

void change_folder() {
  mkdir("inner", 0700);
  printf("%d\n", chdir("inner"));
  work("inside");
  printf("%d\n", rmdir("../inner"));
  work("in a folder that is gone");
}

void short_threads() {
  float* values = allocate();
  std::atomic<int> errors = 0;
  for (int batch = 0; batch < 1250; ++batch) {
    std::jthread threads[8];
    for (std::jthread& thread : threads)
      thread = std::jthread([&] { launch_numbered(1, 1, values, nullptr), errors += cudaGetLastError(); });
  }
  printf("%d errors\n", errors.load());
}

void exit_handlers() {
  struct AtThreadEnd {
    ~AtThreadEnd() { work("thread-local destructor"); }
  };
  work("main");
  atexit([] { work("exit handler"); });
  static pthread_key_t key;
  pthread_key_create(&key, [](void*) { work("key destructor"); });
  std::thread([] {
    thread_local const AtThreadEnd object;
    pthread_setspecific(key, &object);
    work("thread");
  }).join();
}

void use_libraries(int flags) {
  float* values = allocate();
  for (int round = 0; round < 5; ++round) {
    void *extension = load("extension", flags), *old = load("client12", flags);
    printf("%d ", call(extension, "scale_into", values, values));
    printf("%d ", call(old, "fail"));
    printf("%d ", cudaGetLastError());
    printf("%d\n", call(old, "last_error"));
    dlclose(extension);
    dlclose(old);
    printf("unloaded %d\n", load("extension", RTLD_NOW | RTLD_NOLOAD) == nullptr);
  }
}

// The kernel's first launch, on which the shim asks the driver about it, is inside the strictest kind of capture.
void capture() {
  float* values = allocate();
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  cudaStreamCreate(&stream);
  printf("%d ", cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  launch_numbered(1, 1, values, stream);
  printf("%d ", cudaMemsetAsync(values, 0, 16, stream));
  printf("%d ", cudaStreamEndCapture(stream, &graph));
  printf("%d ", cudaGraphInstantiate(&executable, graph, 0));
  printf("%d ", cudaGraphLaunch(executable, stream));
  printf("%d\n", cudaGetLastError());
  printf("%d ", cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  printf("%d ", cudaStreamSynchronize(stream));
  printf("%d ", cudaStreamEndCapture(stream, &graph));
  printf("%d\n", cudaGetLastError());
}

// None of these calls is a cancellation point, so the thread must get past them all.
void cancellation() {
  const pid_t child = checked_fork();
  if (child == 0) pause();
  std::thread([&] {
    pthread_cancel(pthread_self());
    setenv("CUDA_VISIBLE_DEVICES", "0", 1);
    kill(child, SIGKILL);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
    puts("not cancelled");
  }).join();
  kill(child, SIGKILL);
  printf("status %d\n", wait_for(child));
  work("afterwards");
  pthread_cancel(pthread_self());
  _exit(4);
}

// Closing any descriptor of a file drops the process's fcntl locks on it.
void file_locks() {
  const char* const names[] = {"trace.db", "state.db"};
  for (const char* name : names) {
    const int file = open(name, O_RDWR | O_CREAT, 0600);
    struct flock whole = {.l_type = F_WRLCK};
    printf("%d ", ftruncate(file, 1 << 16) + fcntl(file, F_SETLK, &whole));
  }
  work("with locks");
  pid_t child = checked_fork();
  if (child == 0) pause();
  kill(child, SIGKILL);
  wait_for(child);
  if ((child = checked_fork()) == 0) {
    for (const char* name : names) printf("%s is locked: %d\n", name, lockf(open(name, O_RDWR), F_TEST, 0) != 0);
    _exit(0);
  }
  wait_for(child);
}

void adopt_orphans() {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  work("as a reaper");
  if (checked_fork() == 0) _exit(0);
  int children = 0;
  while (wait(nullptr) > 0) ++children;
  printf("%d children\n", children);
}

// Kills and waits in a handler on an alternate stack, and makes its first call on a small thread.
void small_stacks() {
  static pid_t child;
  if ((child = checked_fork()) == 0) work("child"), raise(SIGSTOP);
  waitpid(child, nullptr, WUNTRACED);
  static char memory[64 << 10];
  static const char* handler_frame;
  const stack_t stack{memory, 0, sizeof memory};
  sigaltstack(&stack, nullptr);
  memset(memory, 1, sizeof memory);
  struct sigaction action {};
  action.sa_handler = [](int) {
    handler_frame = static_cast<const char*>(__builtin_frame_address(0));
    kill(child, SIGKILL), wait_for(child);
  };
  action.sa_flags = SA_ONSTACK;
  sigaction(SIGUSR1, &action, nullptr);
  raise(SIGUSR1);
  const char* deepest = std::find_if(memory, std::end(memory), [](char byte) { return byte != 1; });
  printf("the handler fits in 2 KiB: %d\n", handler_frame - deepest < 2048);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 128 << 10);
  pthread_t thread{};
  pthread_create(
      &thread, &attributes, [](void*) -> void* { return work("small thread"), nullptr; }, nullptr);
  pthread_join(thread, nullptr);
}

void remove_trace() {
  work("before");
  unlink("trace.bin");
  work("deleted");
  close(creat("other", 0600));
  printf("%d\n", rename("other", "trace.bin"));
  work("replaced");
}

void many_allocations() {
  for (int i = 0; i < 400; ++i) allocate(256);
}

void many_handles() {
  cudaEvent_t event = nullptr;
  for (int i = 0; i < 100'000; ++i) cudaEventCreate(&event);
}

void many_threads() {
  constexpr int kThreads = 64;
  float* values = allocate();
  pthread_barrier_t all;
  pthread_barrier_init(&all, nullptr, kThreads);
  std::jthread threads[kThreads];
  for (std::jthread& thread : threads)
    thread = std::jthread([&] { launch_numbered(1, 1, values, nullptr), pthread_barrier_wait(&all); });
}

}  // namespace

int main(int, char** arguments) {
  const std::map<std::string, void (*)()> scenarios{
      {"plain", plain},
      {"fork-from-threads", fork_from_threads},
      {"fork-then-cuda", fork_then_cuda},
      {"vfork", use_vfork},
      {"exec", use_exec},
      {"descriptors", reuse_descriptors},
      {"chdir", change_folder},
      {"short-threads", short_threads},
      {"exit-handlers", exit_handlers},
      {"local", [] { use_libraries(RTLD_LAZY | RTLD_LOCAL); }},
      {"global", [] { use_libraries(RTLD_NOW | RTLD_GLOBAL); }},
      {"deepbind", [] { use_libraries(RTLD_NOW | RTLD_DEEPBIND); }},
      {"capture", capture},
      {"cancellation", cancellation},
      {"file-locks", file_locks},
      {"adopt-orphans", adopt_orphans},
      {"small-stacks", small_stacks},
      {"remove-trace", remove_trace},
      {"many-allocations", many_allocations},
      {"many-handles", many_handles},
      {"many-threads", many_threads},
  };
  self = arguments[0];
  setvbuf(stdout, nullptr, _IONBF, 0);
  scenarios.at(arguments[1])();
  print_process_state();
}
