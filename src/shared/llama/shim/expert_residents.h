#pragma once

// Which of one layer's experts the card keeps, each in a slot. An expert's score is a count of its
// uses that fades with each token, so it weighs how lately it was used with how often.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

class Residents {
public:
    static constexpr int NONE = -1;

    explicit Residents(int experts) : uses(experts), scores(experts), slots_of(experts, NONE) {}

    int experts() const { return scores.size(); }
    int slots() const { return experts_in.size(); }
    int slot_of(int expert) const { return slots_of[expert]; }
    // In the latest step.
    int uses_of(int expert) const { return uses[expert]; }

    // Begins a step. `chosen` has `used` experts for each token.
    void count(const std::vector<int32_t> &chosen, size_t used);
    // Gives a slot to each candidate that scores higher than a resident that `may_leave`, or with
    // `must` to as many as there are such residents. Returns those that got one, the best first.
    std::vector<int> admit(std::vector<int> candidates, bool must,
                           const std::function<bool(int expert)> &may_leave);
    // Keeps the best. Returns the slot that each new one's expert had before, or NONE.
    std::vector<int> resize(int slots);

private:
    double score_in(int slot) const;

    std::vector<int> uses;
    std::vector<double> scores;
    // What a use adds. It grows, so that the scores need not all shrink at each token.
    double weight = 1;
    std::vector<int> slots_of;
    std::vector<int> experts_in;
};
