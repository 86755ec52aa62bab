#pragma once

namespace tutti::cli::run {

// Makes this process, instead of init, the parent of any descendant whose own parent dies.
void adoptOrphans();

// Kills and reaps every descendant, whatever group or session it has moved to. Needs adoptOrphans().
void killDescendants();

}  // namespace tutti::cli::run
