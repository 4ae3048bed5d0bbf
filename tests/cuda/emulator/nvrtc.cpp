// NVRTC, as a call of g++. An image is the size of a shared library, and then that library.

#include <unistd.h>

#include <cstring>
#include <fstream>
#include <iterator>
#include <regex>
#include <string>

#include "emulator.h"

struct Program {
  std::string text, image, log;
};

namespace {

std::string take(const std::string& path) {
  std::ifstream file(path);
  std::string text(std::istreambuf_iterator<char>(file), {});
  unlink(path.c_str());
  return text;
}

std::string without_assembly(std::string text) {
  const std::pair<const char*, const char*> replacements[] = {
      {R"(asm\("cvt.f32.f16.*)", "wide = __builtin_bit_cast(_Float16, x.bits);"},
      {R"(asm\("cvt.rn.f16.*)", "rounded.bits = __builtin_bit_cast(u16, (_Float16)x);"},
      {R"(asm\("cvt.rn.bf16.*)", "rounded.bits = to_bf16(x);"},
  };
  for (auto [pattern, plain] : replacements)
    text = std::regex_replace(text, std::regex(pattern), plain);
  return text;
}

}  // namespace

// A version of its own keeps these images apart from real ones in the cache.
API nvrtcVersion(int* major, int* minor) { return *major = 0, *minor = 0; }
API nvrtcCreateProgram(Program** made, const char* text) {
  return *made = new Program{text, "", ""}, 0;
}
API nvrtcDestroyProgram(Program** program) { return delete *program, 0; }
API nvrtcGetProgramLogSize(Program* program, size_t* size) {
  return *size = program->log.size() + 1, 0;
}
API nvrtcGetProgramLog(Program* program, char* log) { return strcpy(log, program->log.c_str()), 0; }
API nvrtcGetCUBINSize(Program* program, size_t* size) { return *size = program->image.size(), 0; }
API nvrtcGetCUBIN(Program* program, char* image) { return program->image.copy(image, -1), 0; }

API nvrtcCompileProgram(Program* program) {
  std::string stem = "/tmp/stepwell-emulator-" + std::to_string(gettid());
  std::ofstream(stem + ".cpp") << without_assembly(program->text) << R"(
    extern "C" const u64 argument_bytes = sizeof(Args);
    extern "C" void start(const Args* args) { body(*args); })";
  std::string command =
      "g++ -std=c++17 -O1 -w -shared -fPIC -fvisibility-inlines-hidden -fno-gnu-unique"
      " -fsanitize=alignment -fsanitize-undefined-trap-on-error -include '" SOURCES "/kernel.h' " +
      stem + ".cpp -o " + stem + ".so 2> " + stem + ".log";
  bool has_failed = system(command.c_str());
  std::string library = take(stem + ".so");
  uint64_t size = library.size();
  *program = {take(stem + ".cpp"), std::string((char*)&size, sizeof size) + library,
              take(stem + ".log")};
  return has_failed ? 6 : 0;
}
