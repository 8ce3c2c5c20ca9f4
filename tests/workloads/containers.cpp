// Ordinary C++ that is heavy in new and delete: strings, maps, vectors and smart pointers.
// It begins when its stdin ends.
#include <cstdio>
#include <map>
#include <memory>
#include <string>
#include <vector>

struct Order {
    std::string customer;
    std::vector<std::unique_ptr<std::string>> items;
};

int main() {
    while (getchar() != EOF) {
    }
    size_t total = 0;
    for (int day = 0; day < 300; day++) {
        std::map<std::string, std::shared_ptr<Order>> orders;
        for (int i = 0; i < 4000; i++) {
            auto order = std::make_shared<Order>();
            order->customer = "customer number " + std::to_string(i * 7919 % 4001);
            for (int item = 0; item <= i % 5; item++) order->items.push_back(std::make_unique<std::string>(20 + item, 'x'));
            orders[order->customer] = order;
        }
        total += orders.size();
    }
    printf("%zu\n", total);
}
