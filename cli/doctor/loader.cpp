#include "doctor/loader.h"

#include <dlfcn.h>
#include <nccl.h>
#include <sys/auxv.h>

#include <optional>

#include "base/error.h"
#include "common/child.h"
#include "common/elf_file.h"
#include "run/preload.h"

namespace tutti::cli::doctor {
namespace {

namespace fs = std::filesystem;

struct Dependency {
  std::string name;
  fs::path file;  // Empty if it was not found.
};

// As ldd does, but with this program's own loader in every case. They come in the order in which symbols are sought.
std::vector<Dependency> dependenciesOf(const fs::path& file, Seconds limit, const std::function<void()>& prepare = {}) {
  const ElfFile elf(file);
  if (!elf.hasDynamicEntry(DT_NEEDED)) return {};
  if (elf.hasDynamicEntry(DT_AUDIT) || elf.hasDynamicEntry(DT_DEPAUDIT)) {
    fail(Status::InvalidUsage, "{} names an audit library, which the loader would run", file.string());
  }
  const ChildOutcome outcome = runChild(limit, [&] {
    Dl_info loader{};
    if (dladdr(reinterpret_cast<void*>(getauxval(AT_BASE)), &loader) == 0) fail(Status::SystemError, "no loader");
    if (prepare) prepare();
    setenv("LD_TRACE_LOADED_OBJECTS", "1", 1);
    // With these it would relocate, and so call the file's resolvers.
    unsetenv("LD_WARN");
    unsetenv("LD_DEBUG");
    // $ORIGIN is the folder of the file itself, not of a link to it.
    return checkSystem(execl(loader.dli_fname, loader.dli_fname, fs::canonical(file).c_str(), nullptr), "run ld.so");
  });
  if (!outcome.trouble.empty()) {
    fail(Status::SystemError, "the dynamic loader {}: {}", outcome.trouble, listed(split(outcome.errors, '\n')));
  }
  // "NAME => PATH (ADDRESS)", "NAME => not found" or "PATH (ADDRESS)".
  std::vector<Dependency> dependencies;
  for (std::string_view line : split(outcome.output, '\n')) {
    line = line.substr(0, line.rfind(" (0x"));
    const std::size_t arrow = line.find(" => ");
    const std::string_view path = arrow == std::string_view::npos ? line : line.substr(arrow + 4);
    dependencies.push_back({fs::path(line.substr(0, arrow)).filename(), path == "not found" ? "" : path});
  }
  return dependencies;
}

bool isNccl(const Dependency& library) {
  // Python's wheels add a hash to the names of the libraries that they bundle.
  for (const char* start : {"libnccl.", "librccl.", "librccl-", "libtutti.", "libtutti_nccl.", "libtutti_rccl."}) {
    if (library.name.starts_with(start)) return true;
  }
  return library.name.starts_with("libnccl-") && !library.file.empty() &&
         ElfFile(library.file).symbolsStartingWith("nccl").defined.contains("ncclAllReduce");
}

std::optional<Dependency> firstNccl(const std::vector<Dependency>& dependencies) {
  const auto found = std::find_if(dependencies.begin(), dependencies.end(), isNccl);
  return found == dependencies.end() ? std::nullopt : std::optional(*found);
}

bool isTutti(const fs::path& library) {
  return ElfFile(library).symbolsStartingWith("tutti").defined.contains("tuttiBarrier");
}

std::string describeLibrary(const fs::path& library) {
  return text("{}, which is {}Tutti", fs::canonical(library).string(), isTutti(library) ? "" : "not ");
}

// The NCCL functions that the file and its other libraries call, and that `library` lacks.
std::optional<Finding> findMissingCalls(const fs::path& file, const std::string& name,
                                        const std::vector<Dependency>& all, const fs::path& library) {
  std::set<std::string> calls = ElfFile(file).symbolsStartingWith("nccl").needed;
  for (const Dependency& other : all) {
    if (!isNccl(other)) calls.merge(ElfFile(other.file).symbolsStartingWith("nccl").needed);
  }
  for (const std::string& call : ElfFile(library).symbolsStartingWith("nccl").defined) calls.erase(call);
  if (calls.empty()) return std::nullopt;
  return Finding{Verdict::Failure, text("{} calls {}, which Tutti does not have", name, listed(calls)),
                 text("Use a build of it for NCCL {}.{} or older.", NCCL_MAJOR, NCCL_MINOR)};
}

Finding checkUnderTuttiRun(const fs::path& file, const std::string& name, Seconds limit) {
  if ((fs::status(file).permissions() & (fs::perms::set_uid | fs::perms::set_gid)) != fs::perms::none) {
    return {Verdict::Warning, text("{} is set-user-ID or set-group-ID, so the loader may ignore `tutti run`", name),
            "Link it with -ltutti instead."};
  }
  const std::vector<Dependency> all = dependenciesOf(file, limit, run::preloadDropIn);
  const std::optional<Dependency> chosen = firstNccl(all);
  if (!chosen || chosen->file.empty()) fail(Status::SystemError, "the loader does not take Tutti's drop-in");
  if (!isTutti(chosen->file)) {
    return {Verdict::Failure, text("under `tutti run` it would still load {}", describeLibrary(chosen->file)),
            "Take that library out of LD_PRELOAD and /etc/ld.so.preload."};
  }
  return findMissingCalls(file, name, all, chosen->file)
      .value_or(Finding{Verdict::Ok, "under `tutti run` it loads Tutti, which has all the functions it needs"});
}

}  // namespace

Findings checkLinkedNccl(const fs::path& file, const std::string& name, Seconds limit) {
  const ElfFile elf(file);
  if (elf.symbolsStartingWith("nccl").defined.contains("ncclAllReduce")) {
    if (isNccl({file.filename(), file})) return {{Verdict::Note, "this is the library " + describeLibrary(file)}};
    if (isTutti(file)) return {{Verdict::Ok, text("{} has Tutti inside it", name)}};
    return {{Verdict::Warning, text("{} has an NCCL inside it, which `tutti run` cannot replace", name),
             "Link it with the shared library: -lnccl, not -lnccl_static."}};
  }
  const std::vector<Dependency> all = dependenciesOf(file, limit);
  const std::optional<Dependency> own = firstNccl(all);
  if (!own) return {};
  const bool found = !own->file.empty();
  if (found && isTutti(own->file)) {
    return {findMissingCalls(file, name, all, own->file)
                .value_or(Finding{Verdict::Ok, text("{} loads {}", name, describeLibrary(own->file))})};
  }
  const Finding alone{Verdict::Note, found ? text("by itself {} loads {}", name, describeLibrary(own->file))
                                           : text("by itself {} cannot start: {} is not found", name, own->name)};
  if (own->name.starts_with("libnccl") || (own->name.starts_with("librccl") && run::preloadsRccl())) {
    return {alone, checkUnderTuttiRun(file, name, limit)};
  }
  return {
      {found ? Verdict::Note : Verdict::Failure, alone.detail,
       text("For Tutti's, add {} to LD_LIBRARY_PATH.",
            (own->name.starts_with("librccl") ? run::libraryFolder() : run::libraryFolder().parent_path()).string())}};
}

std::string describeNcclByName(const fs::path& file, Seconds limit) {
  const auto chosen = firstNccl(dependenciesOf(file, limit, [] { run::appendTo("LD_PRELOAD", "libnccl.so.2"); }));
  return chosen && !chosen->file.empty() ? "would get " + describeLibrary(chosen->file) : "would find none";
}

}  // namespace tutti::cli::doctor
