#include "commands.h"
#include "completion/scripts.h"

namespace tutti::cli {
namespace {

class CompletionCommand : public Command {
 public:
  CompletionCommand()
      : Command("tutti completion",
                "Print the script that makes a shell complete tutti's commands, options and values.") {
    footer(R"(Examples:
  source <(tutti completion bash)    # in ~/.bashrc
  source <(tutti completion zsh)     # in ~/.zshrc, after compinit
  tutti completion fish | source     # in ~/.config/fish/config.fish

The .deb needs none of these.)");
    add_option("SHELL", shell_, "bash, zsh or fish")->required()->option_text(" ");
  }

 private:
  int parseAndRun(std::span<char*> arguments) override {
    if (parseArguments(*this, arguments)) std::fputs(parseChoice("SHELL", shell_, completion::kScripts).source, stdout);
    return 0;
  }

  std::string shell_;
};

}  // namespace

std::unique_ptr<Command> completionCommand() { return std::make_unique<CompletionCommand>(); }

}  // namespace tutti::cli
