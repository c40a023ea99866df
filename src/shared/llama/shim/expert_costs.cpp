#include "expert_costs.h"

#include <algorithm>

namespace {

// How far one measurement moves a cost.
constexpr double SMOOTHING = 1.0 / 8;

constexpr int LONGEST_PERIOD = 8192;
// The steps of each kind that are compared.
constexpr int COMPARED = 5;
// A cache that has been out of use first has to find the present experts.
constexpr int WARMING = 32;
// The other way must take no more than this share of the time.
constexpr double CLEARLY_FASTER = 0.9;

double median(std::vector<double>::iterator first) {
    std::nth_element(first, first + COMPARED / 2, first + COMPARED);
    return first[COMPARED / 2];
}

} // namespace

CpuCost::Split CpuCost::split(const std::vector<int> &uses, size_t most_uses, size_t expert_bytes,
                              double upload_seconds) const {
    Split best{0, uses.size() * upload_seconds};
    size_t total = 0;
    for (size_t count = 1; count <= uses.size() && (total += uses[count - 1]) <= most_uses;
         count++) {
        const double on_cpu = expert_bytes * std::max(count * reading, total * multiplying);
        const double seconds = std::max(on_cpu, (uses.size() - count) * upload_seconds);
        if (seconds < best.seconds) {
            best = {count, seconds};
        }
    }
    return best;
}

void CpuCost::count(size_t experts, size_t uses, size_t expert_bytes, double seconds) {
    const bool is_reading = experts * reading >= uses * multiplying;
    double &bound = is_reading ? reading : multiplying;
    const double measured = seconds / expert_bytes / (is_reading ? experts : uses);
    // A block that was held up once, as by a page fault, says little about the next.
    bound += SMOOTHING * (std::min(measured, 4 * bound) - bound);
    // An expert that is used once has been multiplied in the time that it took.
    multiplying = std::min(multiplying, reading);
}

void Payoff::count(double seconds) {
    if (++steps > period - COMPARED) {
        times.push_back(seconds);
    }
    if (steps < period + COMPARED + (verdict ? 0 : WARMING)) {
        return;
    }
    const bool turns = median(times.end() - COMPARED) < CLEARLY_FASTER * median(times.begin());
    verdict = verdict != turns;
    period = turns ? SHORTEST_PERIOD : std::min(2 * period, LONGEST_PERIOD);
    steps = 0;
    times.clear();
}
