#include "topo/description.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <fstream>
#include <sstream>

#include "base/error.h"
#include "base/os/files.h"

namespace tutti::topo {

Description::Description() { document_->append_child("system").append_attribute("version") = 1; }

Description::Description(std::string xml, std::string name) : name_(std::move(name)), source_(std::move(xml)) {
  if (source_.size() > kMostXmlBytes) {
    fail(Status::InvalidUsage, "{}: a topology file may have at most {} MiB", name_, kMostXmlBytes >> 20);
  }
  const pugi::xml_parse_result result = document_->load_buffer(source_.data(), source_.size());
  // Offsets count the text once it is UTF-8. These files are ASCII, so that is UTF-16 without its zeroes.
  std::erase(source_, '\0');
  if (result.status == pugi::status_no_document_element) failAt(0, "there is no XML here");
  if (!result) failAt(result.offset, text("malformed XML: {}", result.description()));
  const std::string_view root = system().name();
  if (root == "graphs") failAt(system(), "this is an NCCL_GRAPH_DUMP_FILE; the topology is in NCCL_TOPO_DUMP_FILE");
  if (root != "system") failAt(system(), "a topology file has <system> as its outermost element");
  if (const pugi::xml_node second = system().next_sibling("system")) failAt(second, "there is a second <system>");
  int elements = 0;
  checkLimits(system(), 1, elements);
}

Description Description::read(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string xml(kMostXmlBytes + 1, '\0');
  if (file) file.read(xml.data(), static_cast<std::streamsize>(xml.size()));
  if (!file && !file.eof()) checkSystem(-1, "read " + path);
  xml.resize(file.gcount());
  return {std::move(xml), path};
}

void Description::checkLimits(pugi::xml_node element, int depth, int& elements) const {
  if (depth > kMostXmlDepth) failAt(element, text("elements may be nested at most {} deep", kMostXmlDepth));
  if (++elements > kMostXmlElements) failAt(element, text("there may be at most {} elements", kMostXmlElements));
  for (const pugi::xml_node child : element) checkLimits(child, depth + 1, elements);
}

std::string Description::xml() const {
  std::ostringstream all;
  // NCCL's own parser does not take a declaration.
  document_->save(all, "  ", pugi::format_indent | pugi::format_no_declaration);
  return all.str();
}

void Description::write(const std::string& path) const {
  const FileSizeSignalBlocked blocked;
  std::ofstream file(path);
  if (!(file << xml() << std::flush)) checkSystem(-1, "write " + path);
}

double Description::number(pugi::xml_node element, const char* attribute, double fallback) const {
  std::string_view digits = trim(element.attribute(attribute).value());
  if (digits.empty()) return fallback;
  const bool hex = digits.starts_with("0x") || digits.starts_with("0X");
  digits.remove_prefix(hex ? 2 : 0);
  double value = 0;
  const auto [end, error] =
      std::from_chars(digits.begin(), digits.end(), value, hex ? std::chars_format::hex : std::chars_format::general);
  if (error != std::errc() || end != digits.end() || !(std::abs(value) < 1e9)) {
    failAt(element, text("the {} of <{}> must be a number below a billion", attribute, element.name()));
  }
  return value;
}

void Description::failAt(pugi::xml_node element, std::string_view problem) const {
  failAt(element.offset_debug(), problem);
}

void Description::failAt(std::ptrdiff_t offset, std::string_view problem) const {
  if (offset < 0) fail(Status::InvalidUsage, "{}: {}", name_, problem);
  const std::string_view before = std::string_view(source_).substr(0, offset);
  const char lineEnd = source_.find('\n') == std::string::npos ? '\r' : '\n';
  fail(Status::InvalidUsage, "{}: line {}: {}", name_, std::ranges::count(before, lineEnd) + 1, problem);
}

std::uint64_t busNumber(std::string_view busId) {
  std::uint64_t number = 0;
  for (const char& character : busId) {
    int digit = 0;
    if (std::from_chars(&character, &character + 1, digit, 16).ec == std::errc()) number = number << 4 | digit;
  }
  return number;
}

}  // namespace tutti::topo
