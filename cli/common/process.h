// Children, output and whereabouts of this process.
#pragma once

#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/os/files.h"
#include "base/os/system.h"

namespace tutti::cli {

// Makes a write beyond `ulimit -f` fail instead of killing this process. Programs that it starts are not affected.
void surviveFileSizeLimit();

// A fork whose child does not outlive the caller and does not repeat its buffered output.
pid_t forkChild();
// Returns the status as waitpid gives it.
int waitForChild(pid_t child);
// "exited with status 3" or "died of signal 9 (Killed)".
std::string describeEnding(int status);

// False if the descriptor takes no more.
bool writeAll(int descriptor, std::string_view bytes);
// False if the file system has since found that it cannot keep what it took, as NFS does only when a file is closed.
bool writesWereKept(int descriptor);
// Fails if anything that was printed to standard output did not get there.
void flushOutput();
// Fails if `file` did not open, or takes no more.
void writeFile(const FileDescriptor& file, std::string_view path, std::string_view bytes);

// The folder that holds this program's bin/ and lib/.
std::filesystem::path installedTree();

}  // namespace tutti::cli
