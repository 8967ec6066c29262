// Threads share one set of weights, and each has its own last error. It prints the version.
#include <crossgemm_backend.h>

#include <crossgemm.h>

#include <cassert>
#include <iostream>
#include <memory>
#include <string>
#include <thread>
#include <vector>

using Weights = std::unique_ptr<crossgemm_weights, decltype(&crossgemm_weights_destroy)>;

static void serve(const crossgemm_weights *weights, size_t side, int id) {
    const std::vector<double> x(side * side, id);
    std::vector<double> y(side * side);
    const crossgemm_tensor a = crossgemm_matrix(x.data(), CROSSGEMM_F64, side, side);
    const crossgemm_tensor c = crossgemm_matrix(y.data(), CROSSGEMM_F64, side, side);
    crossgemm_tensor b{};
    b.size = sizeof b;
    b.weights = weights;
    crossgemm_product product{};
    product.size = sizeof product;
    product.a = &a;
    product.b = &b;
    product.c = &c;

    const std::string absent = "absent" + std::to_string(id);
    assert(crossgemm_warm(absent.c_str()) == CROSSGEMM_UNAVAILABLE);
    for (int round = 0; round < 4; round++) {
        assert(crossgemm_multiply(&product, nullptr) == CROSSGEMM_OK);
        assert(y == std::vector<double>(side * side, 2.0 * id * side));
    }
    assert(std::string(crossgemm_last_error()).find(absent) != std::string::npos);
}

int main() {
    const size_t side = 130;
    const std::vector<double> twos(side * side, 2);
    const crossgemm_tensor dense = crossgemm_matrix(twos.data(), CROSSGEMM_F64, side, side);
    crossgemm_weights *packed;
    assert(crossgemm_weights_pack("cpu", &dense, nullptr, &packed) == CROSSGEMM_OK);
    const Weights weights(packed, crossgemm_weights_destroy);

    std::vector<std::thread> threads;
    for (int id = 1; id <= 4; id++) threads.emplace_back(serve, weights.get(), side, id);
    for (std::thread &thread : threads) thread.join();
    assert(*crossgemm_last_error() == '\0');
    std::cout << crossgemm_version() << '\n';
}
