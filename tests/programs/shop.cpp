// Fills standard containers from the main thread and from two others.
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

namespace shop {
struct Cart {
    std::map<int, std::vector<std::string>> items;

    __attribute__((noipa)) void add(int id) {
        items[id % 1000].emplace_back(200, 'x'); // add line
    }
};
} // namespace shop

int main() {
    std::function<void()> fill = [] {
        auto cart = new shop::Cart;
        for (int id = 0; id < 50000; id++) cart->add(id);
    };
    std::thread first(fill), second(fill);
    fill();
    first.join();
    second.join();
}
