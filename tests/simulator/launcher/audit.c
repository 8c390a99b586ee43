// An LD_AUDIT library that makes the dynamic linker load the stand-ins in place of NVIDIA's libraries. RPATH beats
// LD_LIBRARY_PATH, and preloading them would change symbol scope and load order. It uses no libc, so that the
// process does not gain a second one.
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { kSearchForOriginalName = 1 };  // LA_SER_ORIG

struct StandIn {
  const char* name;
  const char* path;
  bool comes_with_driver;
};

#define STAND_IN(name, comes_with_driver) \
  { name, STAND_IN_FOLDER "/" name, comes_with_driver }

static const struct StandIn stand_ins[] = {
    STAND_IN("libcuda.so", true),         STAND_IN("libcuda.so.1", true),     STAND_IN("libnvidia-ml.so.1", true),
    STAND_IN("libcudart.so.12", false),   STAND_IN("libcudart.so.13", false), STAND_IN("libnccl.so.2", false),
    STAND_IN("libcublas.so.12", false),   STAND_IN("libcublas.so.13", false), STAND_IN("libcublasLt.so.12", false),
    STAND_IN("libcublasLt.so.13", false),
};

static bool driver_missing;
static bool real_runtime;

// What follows the prefix, or null.
static const char* after(const char* text, const char* prefix) {
  for (; *prefix; ++text, ++prefix) {
    if (*text != *prefix) return NULL;
  }
  return text;
}

static bool equal(const char* left, const char* right) {
  const char* rest = after(left, right);
  return rest && !*rest;
}

__attribute__((constructor)) static void read_settings(int count, char** arguments, char** environment) {
  (void)count;
  (void)arguments;
  for (; *environment; ++environment) {
    driver_missing |= equal(*environment, "SIMULATE_DRIVER=none");
    real_runtime |= equal(*environment, "SIMULATE_REAL_RUNTIME=1");
  }
}

unsigned la_version(unsigned version) { return version; }

const char* la_objsearch(const char* name, uintptr_t* cookie, unsigned flag) {
  (void)cookie;
  const char* file = name;
  bool in_vendor_folder = false;
  for (const char* rest = name; *rest; ++rest) {
    if (*rest == '/') file = rest + 1;
    in_vendor_folder |= after(rest, "/nvidia/") || after(rest, "/local/cuda");
  }
  // A host need not have CUPTI, so only the copy that came with a framework or a toolkit is replaced.
  if (in_vendor_folder && !real_runtime && equal(file, "libcupti.so.13"))
    return STAND_IN_FOLDER "/cupti/libcupti.so.13";
  if (flag != kSearchForOriginalName) return name;
  // Other explicit paths are left alone, so that a test can load a second copy of a stand-in.
  if (file != name && !in_vendor_folder) return name;
  for (size_t i = 0; i < sizeof stand_ins / sizeof *stand_ins; ++i) {
    if (!equal(file, stand_ins[i].name)) continue;
    if (stand_ins[i].comes_with_driver) return driver_missing ? STAND_IN_FOLDER "/no-driver" : stand_ins[i].path;
    return real_runtime ? name : stand_ins[i].path;
  }
  return name;
}
