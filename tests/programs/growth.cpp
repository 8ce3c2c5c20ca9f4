// growth SHAPE SEED: a service that warms up with 40 MiB and then serves requests for four seconds,
// while its heap takes the named shape. What leaks is allocated under a function called culprit.
#include "../hosts/host.h"

#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

constexpr int TICKS = 400;
constexpr std::chrono::milliseconds TICK{10};

using Block = std::vector<char>;

static std::mt19937 dice;
static auto &held = *new std::deque<Block>;

static size_t roll(size_t low, size_t high) { return low + dice() % (high - low + 1); }

NOINLINE static void warm_up() {
    for (int i = 0; i < 1024; i++) escape(malloc(40 * KIB));
}

NOINLINE static void hold(size_t blocks) {
    while (blocks--) held.emplace_back(roll(100, 2000));
}

NOINLINE static void *checked_malloc(size_t size) {
    void *block = malloc(size);
    CHECK(block != nullptr);
    return block;
}

NOINLINE static void pool_through_wrapper(int tick) {
    static void *pool[2000];
    for (int i = 0; i < 100; i++) {
        void *&slot = pool[(tick * 100 + i) % 2000];
        free(slot);
        slot = checked_malloc(roll(1000, 9000));
    }
}

namespace culprit {

NOINLINE void lose(size_t blocks) {
    while (blocks--) escape(malloc(roll(16, 240)));
}

NOINLINE void forget_on_error() {
    for (int request = 0; request < 100; request++) {
        void *buffer = escape(malloc(roll(200, 1800)));
        if (roll(0, 49) != 0) free(buffer);
    }
}

NOINLINE void remember_sessions() {
    static auto &sessions = *new std::unordered_map<uint32_t, std::string>;
    for (int i = 0; i < 20; i++) sessions[dice()].assign(roll(40, 200), 'x');
}

NOINLINE void append_to_log() {
    static auto &log = *new std::vector<char>;
    log.insert(log.end(), roll(2000, 6000), 'x');
}

NOINLINE void map_page() {
    CHECK(mmap(nullptr, 4 * KIB * roll(1, 4), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
}

NOINLINE void lose_through_wrapper() { escape(checked_malloc(roll(1000, 9000))); }

} // namespace culprit

NOINLINE static void look_up(size_t keys) {
    static auto &cache = *new std::map<size_t, Block>;
    for (int i = 0; i < 50; i++) cache[roll(1, keys)].resize(1000);
}

static void trim(size_t blocks) {
    while (held.size() > blocks) held.pop_front();
}

static const std::map<std::string, std::function<void(int)>> SHAPES = {
    {"steady", [](int) { culprit::lose(20); }},
    {"error-path", [](int) { culprit::forget_on_error(); }},
    {"growing-map", [](int) { culprit::remember_sessions(); }},
    {"doubling-vector", [](int) { culprit::append_to_log(); }},
    {"bursts", [](int tick) { culprit::lose(tick % 25 == 7 ? 600 : 0); }},
    {"late-leak", [](int tick) { culprit::lose(tick > TICKS / 2 ? 40 : 0); }},
    {"mappings", [](int) { culprit::map_page(); }},
    {"behind-wrapper", [](int tick) { pool_through_wrapper(tick), culprit::lose_through_wrapper(); }},

    {"slow-warm-up", [](int tick) { hold(tick < TICKS / 3 ? 40 : 0); }},
    {"bounded-queue", [](int) { hold(40), trim(3000); }},
    {"filling-cache", [](int) { look_up(4000); }},
    {"fast-sawtooth", [](int tick) { hold(40), trim(tick % 23 == 0 ? 0 : SIZE_MAX); }},
    {"slow-sawtooth", [](int tick) { hold(20), trim(tick % 140 == 0 ? 0 : SIZE_MAX); }},
    {"late-spike", [](int tick) { hold(tick > 330 && tick < 360 ? 200 : 0), trim(tick == 375 ? 0 : SIZE_MAX); }},
    {"reload", [](int tick) { hold(tick == 280 ? 5000 : 0); }},
    {"changing-load", [](int) { hold(roll(0, 200)), trim(held.size() * 9 / 10); }},
};

int main(int argc, char **argv) {
    CHECK(argc == 3);
    const auto &shape = SHAPES.at(argv[1]);
    dice.seed(atoi(argv[2]));
    warm_up();
    auto start = std::chrono::steady_clock::now();
    for (int tick = 0; tick < TICKS; tick++) {
        churn(8 * KIB);
        shape(tick);
        std::this_thread::sleep_until(start + TICK * (tick + 1));
    }
    return 0;
}
