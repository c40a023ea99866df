#pragma once

// What experts cost on this machine, as measured while it serves.

#include <cstddef>
#include <vector>

// The CPU is bound either by reading each expert once, or by multiplying it for each of its uses.
class CpuCost {
public:
    // How the experts that the card lacks are shared out.
    struct Split {
        // So many of the first go to the CPU, while the others are uploaded.
        size_t on_cpu;
        double seconds;
    };

    // `uses` has each missing expert's, rising. The CPU takes at most `most_uses` of them in all.
    Split split(const std::vector<int> &uses, size_t most_uses, size_t expert_bytes,
                double upload_seconds) const;
    void count(size_t experts, size_t uses, size_t expert_bytes, double seconds);

private:
    // In seconds, for each byte of an expert.
    double reading = 1 / 40e9;
    double multiplying = 1 / 200e9;
};

// Whether single tokens are decoded sooner with the cache than by the CPU alone. Now and then it
// has a few decoded the other way, and less often the longer its verdict stands.
class Payoff {
public:
    bool pays() const { return verdict; }
    bool uses_cache() const { return verdict != (steps >= period); }
    void count(double seconds);

private:
    static constexpr int SHORTEST_PERIOD = 256;

    bool verdict = true;
    int period = SHORTEST_PERIOD;
    int steps = 0;
    // Those of the period's last steps, and then those of the trial.
    std::vector<double> times;
};
