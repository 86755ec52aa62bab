#include "program.h"

#include <elf.h>
#include <fcntl.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <system_error>

#include "system.h"

namespace tutti::cli::run {
namespace {

namespace fs = std::filesystem;

Failure cannotRun(const std::string& name, int error) {
  return {error == ENOENT ? kNotFound : kCannotRun,
          "cannot run '" + name + "': " + std::generic_category().message(error)};
}

int obstacleToRunning(const fs::path& file) {
  if (access(file.c_str(), X_OK) != 0) return errno;
  std::error_code ignored;
  return fs::is_directory(file, ignored) ? EISDIR : 0;
}

fs::path locate(const std::string& name) {
  if (name.find('/') != std::string::npos) {
    if (const int error = obstacleToRunning(name)) throw cannotRun(name, error);
    return name;
  }
  const char* path = std::getenv("PATH");
  std::istringstream folders(std::string(path != nullptr ? path : "/bin:/usr/bin") + ':');
  bool denied = false;
  for (std::string folder; std::getline(folders, folder, ':');) {
    fs::path file = fs::path(folder.empty() ? "." : folder) / name;
    const int error = obstacleToRunning(file);
    if (error == 0) return file;
    denied = denied || (error == EACCES && access(file.c_str(), F_OK) == 0);
  }
  if (denied) throw cannotRun(name, EACCES);
  throw Failure(kNotFound, "cannot run '" + name + "': command not found");
}

template <typename Record>
bool readAt(const Descriptor& file, size_t offset, Record& record) {
  return pread(file.get(), &record, sizeof record, static_cast<off_t>(offset)) == sizeof record;
}

}  // namespace

Program::Program(std::vector<std::string> words) : words_(std::move(words)), file_(locate(words_.front())) {}

bool Program::isStatic() const {
  const Descriptor file(open(file_.c_str(), O_RDONLY | O_CLOEXEC));
  Elf64_Ehdr header{};
  if (!readAt(file, 0, header) || std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) return false;
  if (header.e_ident[EI_CLASS] != ELFCLASS64) return false;
  for (size_t index = 0; index < header.e_phnum; ++index) {
    Elf64_Phdr segment{};
    if (!readAt(file, header.e_phoff + index * header.e_phentsize, segment)) return false;
    if (segment.p_type == PT_INTERP) return false;
  }
  return true;
}

void Program::replaceThisProcess() const {
  std::vector<std::string> words = words_;
  std::vector<char*> pointers(words.size() + 1);
  for (size_t index = 0; index < words.size(); ++index) pointers[index] = words[index].data();
  execvp(file_.c_str(), pointers.data());
  throw cannotRun(name(), errno);
}

}  // namespace tutti::cli::run
