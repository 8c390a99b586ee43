// Libraries and their kernels, which belong to no context; modules and their functions, which do.
#include <algorithm>
#include <cstdio>

#include "driver/launch.h"
#include "driver/memory.h"

struct CUlib_st {
  std::string copy;  // Of the image, unless the caller promised to keep it.
  std::vector<sim::Code> choices;
  std::map<const sim::Code*, sim::Program> programs;
  std::map<uint64_t, CUmodule> modules;  // By context id.
  std::map<std::string, CUkernel> kernels;
};

struct CUkern_st {
  CUlibrary library;
  std::string name;
  std::map<uint64_t, CUfunction> functions;  // By context id.
};

struct CUmod_st {
  CUlibrary library;
  bool owns_library;
  CUcontext context;
  const sim::Program& program;
  std::map<std::string, CUfunction> functions;
  std::map<std::string, CUdeviceptr> variables;
};

namespace sim {
namespace {

auto& libraries = immortal<std::set<CUlibrary>>();
auto& kernels = immortal<std::set<CUkernel>>();
auto& modules = immortal<std::set<CUmodule>>();
auto& functions = immortal<std::set<CUfunction>>();

CUresult open_image(std::unique_ptr<CUlib_st>& library, std::string_view image, bool preserved) {
  library = std::make_unique<CUlib_st>();
  if (!preserved) library->copy = image;
  library->choices = list_code(preserved ? image : std::string_view(library->copy));
  REQUIRE(!library->choices.empty(), INVALID_IMAGE);
  return CUDA_SUCCESS;
}

CUresult read_file(const char* path, std::string& contents) {
  REQUIRE(path, INVALID_VALUE);
  std::FILE* file = std::fopen(path, "rbe");
  REQUIRE(file, FILE_NOT_FOUND);
  char block[4096];
  while (const size_t size = std::fread(block, 1, sizeof block, file)) contents.append(block, size);
  std::fclose(file);
  return CUDA_SUCCESS;
}

CUresult program_of(CUlibrary library, const Code* code, const Program*& program) {
  if (!library->programs.contains(code)) {
    Program read;
    if (const CUresult error = read_program(*code, read)) return fail(error);
    library->programs[code] = std::move(read);
  }
  program = &library->programs[code];
  return CUDA_SUCCESS;
}

// For questions that name no context. Loading is lazy, so they are answered even if no GPU can run the code.
CUresult any_program_of(CUlibrary library, const Program*& program) {
  const Code* code = nullptr;
  choose_code(library->choices, gpu_of(current_context() ? current_context()->device : 0).sm, code);
  return program_of(library, code ? code : &library->choices.front(), program);
}

CUresult module_of(CUlibrary library, CUcontext context, CUmodule& module) {
  if (!library->modules.contains(context->id)) {
    const Code* code = nullptr;
    if (const CUresult error = choose_code(library->choices, gpu_of(context->device).sm, code)) return fail(error);
    const Program* program = nullptr;
    TRY(program_of(library, code, program));
    const bool owns_library = !libraries.contains(library);
    library->modules[context->id] = *modules.insert(new CUmod_st{library, owns_library, context, *program}).first;
  }
  module = library->modules[context->id];
  return CUDA_SUCCESS;
}

CUresult function_of(CUmodule module, const std::string& name, CUfunction& function) {
  const auto found = module->program.kernels.find(name);
  REQUIRE(found != module->program.kernels.end(), NOT_FOUND);
  CUfunction& known = module->functions[name];
  if (!known) known = new CUfunc_st{module, module->context, module->program.sm, found->first, found->second};
  function = *functions.insert(known).first;
  return CUDA_SUCCESS;
}

CUresult variable_of(CUmodule module, const char* name, MemoryKind kind, CUdeviceptr* address, size_t* size) {
  REQUIRE(name, INVALID_VALUE);
  const auto found = module->program.variables.find(name);
  REQUIRE(found != module->program.variables.end(), NOT_FOUND);
  CUdeviceptr& known = module->variables[name];
  if (!known) TRY(allocate(&known, found->second, kind, module->context, module->context->device));
  store(address, known);
  store(size, found->second);
  return CUDA_SUCCESS;
}

CUresult load_module(CUmodule* module, std::string_view image) {
  REQUIRE(module, INVALID_VALUE);
  std::unique_ptr<CUlib_st> library;
  TRY(open_image(library, image, false));
  TRY(module_of(library.get(), current_context(), *module));
  (*module)->library = library.release();
  return CUDA_SUCCESS;
}

CUresult load_library(CUlibrary* handle, std::string_view image, bool preserved) {
  REQUIRE(handle, INVALID_VALUE);
  std::unique_ptr<CUlib_st> library;
  TRY(open_image(library, image, preserved));
  return answer(handle, *libraries.insert(library.release()).first);
}

void unload(CUlibrary library) {
  for (const auto& [context_id, module] : library->modules) {
    for (const auto& [name, function] : module->functions) {
      functions.erase(function);
      delete function;
    }
    for (const auto& [name, address] : module->variables) {
      if (address && module->context->id == context_id) release(*find_region(address));
    }
    modules.erase(module);
    delete module;
  }
  for (const auto& [name, kernel] : library->kernels) {
    kernels.erase(kernel);
    delete kernel;
  }
  delete library;
}

CUresult describe_parameter(const std::vector<Parameter>& parameters, size_t index, size_t* offset, size_t* size) {
  REQUIRE(index < parameters.size(), INVALID_VALUE);
  store(size, parameters[index].size);
  return answer(offset, parameters[index].offset);
}

}  // namespace

CUresult resolve_function(CUfunction& function, CUcontext context) {
  if (functions.contains(function)) return CUDA_SUCCESS;
  auto* kernel = reinterpret_cast<CUkernel>(function);
  REQUIRE(kernels.contains(kernel), INVALID_HANDLE);
  TRY(check_context(context));
  CUfunction& known = kernel->functions[context->id];
  if (!known) {
    CUmodule module = nullptr;
    TRY(module_of(kernel->library, context, module));
    TRY(function_of(module, kernel->name, known));
  }
  function = known;
  return CUDA_SUCCESS;
}

extern "C" {

CUresult cuModuleGetLoadingMode(CUmoduleLoadingMode* mode) { return answer(mode, CU_MODULE_LAZY_LOADING); }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  ENTER(kContext);
  REQUIRE(image, INVALID_VALUE);
  return load_module(module, measure_image(image));
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(module, image);
}

CUresult cuModuleLoadFatBinary(CUmodule* module, const void* image) { return cuModuleLoadData(module, image); }

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  ENTER(kContext);
  std::string image;
  TRY(read_file(path, image));
  return load_module(module, image);
}

CUresult cuModuleUnload(CUmodule module) {
  ENTER(kInit);
  REQUIRE(modules.contains(module) && module->owns_library, INVALID_HANDLE);
  unload(module->library);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER(kInit);
  REQUIRE(modules.contains(module), INVALID_HANDLE);
  REQUIRE(function && name, INVALID_VALUE);
  return function_of(module, name, *function);
}

CUresult cuModuleGetGlobal_v2(CUdeviceptr* address, size_t* size, CUmodule module, const char* name) {
  ENTER(kContext);
  REQUIRE(modules.contains(module), INVALID_HANDLE);
  return variable_of(module, name, MemoryKind::kDevice, address, size);
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned,
                           CUlibraryOption* options, void**, unsigned option_count) {
  ENTER(kInit);
  REQUIRE(image, INVALID_VALUE);
  const bool preserved = std::count(options, options + option_count, CU_LIBRARY_BINARY_IS_PRESERVED) > 0;
  return load_library(library, measure_image(image), preserved);
}

CUresult cuLibraryLoadFromFile(CUlibrary* library, const char* path, CUjit_option*, void**, unsigned, CUlibraryOption*,
                               void**, unsigned) {
  ENTER(kInit);
  std::string image;
  TRY(read_file(path, image));
  return load_library(library, image, false);
}

CUresult cuLibraryUnload(CUlibrary library) {
  ENTER(kInit);
  REQUIRE(libraries.erase(library), INVALID_HANDLE);
  unload(library);
  return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  ENTER(kInit);
  REQUIRE(libraries.contains(library), INVALID_HANDLE);
  REQUIRE(name, INVALID_VALUE);
  const Program* program = nullptr;
  TRY(any_program_of(library, program));
  REQUIRE(program->kernels.contains(name), NOT_FOUND);
  CUkernel& known = library->kernels[name];
  if (!known) known = *kernels.insert(new CUkern_st{library, name}).first;
  return answer(kernel, known);
}

CUresult cuLibraryGetModule(CUmodule* module, CUlibrary library) {
  ENTER(kContext);
  REQUIRE(libraries.contains(library), INVALID_HANDLE);
  REQUIRE(module, INVALID_VALUE);
  return module_of(library, current_context(), *module);
}

CUresult cuLibraryGetGlobal(CUdeviceptr* address, size_t* size, CUlibrary library, const char* name) {
  ENTER(kContext);
  REQUIRE(libraries.contains(library), INVALID_HANDLE);
  CUmodule module = nullptr;
  TRY(module_of(library, current_context(), module));
  return variable_of(module, name, MemoryKind::kDevice, address, size);
}

CUresult cuLibraryGetManaged(CUdeviceptr* address, size_t* size, CUlibrary library, const char* name) {
  ENTER(kContext);
  REQUIRE(libraries.contains(library), INVALID_HANDLE);
  // One copy serves all devices: the first module's.
  CUmodule module = library->modules.empty() ? nullptr : library->modules.begin()->second;
  if (!module) TRY(module_of(library, current_context(), module));
  return variable_of(module, name, MemoryKind::kManaged, address, size);
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  ENTER(kContext);
  REQUIRE(kernels.contains(kernel), INVALID_HANDLE);
  auto* resolved = reinterpret_cast<CUfunction>(kernel);
  TRY(resolve_function(resolved, current_context()));
  return answer(function, resolved);
}

CUresult cuKernelGetName(const char** name, CUkernel kernel) {
  ENTER(kInit);
  REQUIRE(machine().driver_version >= 12030, NOT_SUPPORTED);
  REQUIRE(kernels.contains(kernel), INVALID_HANDLE);
  return answer(name, kernel->name.c_str());
}

CUresult cuKernelGetParamInfo(CUkernel kernel, size_t index, size_t* offset, size_t* size) {
  ENTER(kInit);
  REQUIRE(machine().driver_version >= 12040, NOT_SUPPORTED);
  REQUIRE(kernels.contains(kernel), INVALID_HANDLE);
  const Program* program = nullptr;
  TRY(any_program_of(kernel->library, program));
  const auto found = program->kernels.find(kernel->name);
  REQUIRE(found != program->kernels.end(), NOT_FOUND);
  return describe_parameter(found->second.parameters, index, offset, size);
}

extern "C" CUresult cuKernelGetParamCount(CUkernel kernel, size_t* count) {
  ENTER(kInit);
  REQUIRE(machine().driver_version >= 13020, NOT_SUPPORTED);
  REQUIRE(kernels.contains(kernel), INVALID_HANDLE);
  const Program* program = nullptr;
  TRY(any_program_of(kernel->library, program));
  const auto found = program->kernels.find(kernel->name);
  REQUIRE(found != program->kernels.end(), NOT_FOUND);
  return answer(count, found->second.parameters.size());
}

CUresult cuKernelGetLibrary(CUlibrary* library, CUkernel kernel) {
  ENTER(kInit);
  REQUIRE(machine().driver_version >= 12050, NOT_SUPPORTED);
  REQUIRE(kernels.contains(kernel), INVALID_HANDLE);
  return answer(library, kernel->library);
}

// Only launches are documented to take a CUkernel in place of a CUfunction, so these three do not.
CUresult cuFuncGetName(const char** name, CUfunction function) {
  ENTER(kInit);
  REQUIRE(machine().driver_version >= 12030, NOT_SUPPORTED);
  REQUIRE(functions.contains(function), INVALID_HANDLE);
  return answer(name, function->name.c_str());
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t* offset, size_t* size) {
  ENTER(kInit);
  REQUIRE(machine().driver_version >= 12040, NOT_SUPPORTED);
  REQUIRE(functions.contains(function), INVALID_HANDLE);
  return describe_parameter(function->kernel.parameters, index, offset, size);
}

extern "C" CUresult cuFuncGetParamCount(CUfunction function, size_t* count) {
  ENTER(kInit);
  REQUIRE(machine().driver_version >= 13020, NOT_SUPPORTED);
  REQUIRE(functions.contains(function), INVALID_HANDLE);
  return answer(count, function->kernel.parameters.size());
}

CUresult cuFuncGetModule(CUmodule* module, CUfunction function) {
  ENTER(kInit);
  REQUIRE(functions.contains(function), INVALID_HANDLE);
  return answer(module, function->module);
}

}  // extern "C"
}  // namespace sim
