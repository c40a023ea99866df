#include "expert_residents.h"
#include "shim.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace {

constexpr double LARGEST_WEIGHT = 1e30;
// In tokens.
constexpr double HALF_LIFE = 16;

} // namespace

void Residents::count(const std::vector<int32_t> &chosen, size_t used) {
    // On the routing of real models, counting earlier uses gains nothing once half of the experts
    // have a slot. From there on this is LRU.
    const bool counts_earlier_uses = 2 * slots() <= experts();
    const double growth = std::exp2(1 / (HALF_LIFE * used));
    std::fill(uses.begin(), uses.end(), 0);
    for (size_t first = 0; first < chosen.size(); first += used) {
        // The router's first choice comes last, and so weighs most.
        for (size_t at = first + used; at-- > first;) {
            const int expert = chosen[at];
            weight *= growth;
            uses[expert]++;
            scores[expert] = weight + (counts_earlier_uses ? scores[expert] : 0);
        }
        if (weight > LARGEST_WEIGHT) {
            for (double &score : scores) {
                score /= weight;
            }
            weight = 1;
        }
    }
}

std::vector<int> Residents::admit(std::vector<int> candidates, bool must,
                                  const std::function<bool(int)> &may_leave) {
    std::vector<int> open;
    for (int slot = 0; slot < slots() && !candidates.empty(); slot++) {
        if (experts_in[slot] == NONE || may_leave(experts_in[slot])) {
            open.push_back(slot);
        }
    }
    candidates.erase(std::remove_if(candidates.begin(), candidates.end(),
                                    [&](int expert) { return slots_of[expert] != NONE; }),
                     candidates.end());
    std::sort(candidates.begin(), candidates.end(),
              [&](int a, int b) { return scores[a] > scores[b]; });
    const size_t most = std::min(open.size(), candidates.size());
    std::partial_sort(open.begin(), open.begin() + most, open.end(),
                      [&](int a, int b) { return score_in(a) < score_in(b); });
    size_t count = 0;
    for (; count < most && (must || scores[candidates[count]] > score_in(open[count])); count++) {
        int &resident = experts_in[open[count]];
        if (resident != NONE) {
            slots_of[resident] = NONE;
        }
        resident = candidates[count];
        slots_of[resident] = open[count];
    }
    candidates.resize(count);
    return candidates;
}

std::vector<int> Residents::resize(int count) {
    std::vector<int> sources(slots());
    std::iota(sources.begin(), sources.end(), 0);
    std::sort(sources.begin(), sources.end(),
              [&](int a, int b) { return score_in(a) > score_in(b); });
    sources.resize(count, NONE);
    const std::vector<int> before = std::exchange(experts_in, std::vector<int>(count, NONE));
    std::fill(slots_of.begin(), slots_of.end(), NONE);
    for (int slot = 0; slot < count; slot++) {
        if (sources[slot] == NONE || before[sources[slot]] == NONE) {
            sources[slot] = NONE;
        } else {
            experts_in[slot] = before[sources[slot]];
            slots_of[experts_in[slot]] = slot;
        }
    }
    return sources;
}

double Residents::score_in(int slot) const {
    return experts_in[slot] == NONE ? -1 : scores[experts_in[slot]];
}

// The hits of a layer that decodes these tokens one by one, if each upload arrives by the next.
extern "C" size_t lw_replay_routing(const int32_t *chosen, size_t tokens, size_t used,
                                    int32_t experts, int32_t slots) noexcept {
    Residents residents(experts);
    residents.resize(slots);
    size_t hits = 0;
    for (const int32_t *token = chosen; token != chosen + tokens * used; token += used) {
        residents.count({token, token + used}, used);
        hits += std::count_if(token, token + used, [&](int expert) {
            return residents.slot_of(expert) != Residents::NONE;
        });
        residents.admit({token, token + used}, true,
                        [&](int expert) { return residents.uses_of(expert) == 0; });
    }
    return hits;
}
