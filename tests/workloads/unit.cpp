// A unit with much DWARF, which can be linked into one program any number of times. Each copy allocates.
#include <map>
#include <regex>

static auto *const rules = new std::map<std::string, std::regex>{{std::string(9000, 'x'), std::regex("[a-z]+")}};
static const bool matches = std::regex_match("abc", rules->begin()->second);
