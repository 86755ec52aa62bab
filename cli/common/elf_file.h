// What a program or a library says of itself.
#pragma once

#include <elf.h>

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "base/os/files.h"
#include "base/os/system.h"

namespace tutti::cli {

// A file that is missing, damaged or of another kind has nothing in it.
class ElfFile {
 public:
  struct Symbols {
    std::set<std::string> defined;
    std::set<std::string> needed;
  };

  explicit ElfFile(const std::filesystem::path& path);

  explicit operator bool() const { return !segments_.empty(); }
  bool hasSegment(Elf64_Word type) const;
  bool hasDynamicEntry(Elf64_Sxword tag) const;
  Symbols symbolsStartingWith(std::string_view prefix) const;

 private:
  template <class Record>
  std::vector<Record> readTable(std::uint64_t offset, std::uint64_t bytes) const;

  FileDescriptor file_;
  Elf64_Ehdr header_{};
  std::vector<Elf64_Phdr> segments_;
};

}  // namespace tutti::cli
