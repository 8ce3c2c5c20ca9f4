// A small service with known answers: a cache, sessions that leak, and buffers
// that do not. The argument is how many requests it serves.
#include <cstdlib>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace shop {
struct Session {
    char token[2000];
};

std::map<int, std::string> *cache;
std::vector<Session *> *sessions;
void *volatile sink;

static inline __attribute__((always_inline)) Session *make_session() {
    return new Session; // session line
}

__attribute__((noipa)) void log_in() {
    sessions->push_back(make_session()); // log in line
}

__attribute__((noipa)) void remember(int id) {
    (*cache)[id % 500] = std::string(4000, 'x'); // cache line
}

__attribute__((noipa)) void render(int depth) {
    if (depth > 0) render(depth - 1); // recursion line
    sink = malloc(3000);              // buffer line
    free(sink);
}

__attribute__((noipa)) void serve(int id) {
    log_in();     // calls log in
    remember(id); // calls remember
    render(2);
    sink = nullptr;
}
} // namespace shop

int main(int count, char **arguments) {
    shop::cache = new std::map<int, std::string>;
    shop::sessions = new std::vector<shop::Session *>;
    int requests = count > 1 ? atoi(arguments[1]) : 4096;
    for (int id = 0; id < requests; id++) shop::serve(id); // main line
}
