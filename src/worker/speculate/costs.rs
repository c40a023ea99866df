//! How long a step takes, by its width and the depth of the context, as lately measured.

use std::collections::{BTreeMap, VecDeque};

/// A median of this many ignores a step that the system interrupted.
const KEPT: usize = 5;
/// A width that has not been tried for this many steps counts as unknown, so it may be tried again.
const LIFETIME: u64 = 512;

/// How a step's time grows with its width: in a straight line, by the width to some power.
#[derive(Clone, Copy)]
struct Growth {
    power: f64,
    /// The part of the narrowest step that is hoped to grow, until a wider one has been measured.
    hoped_share: f64,
}

const DENSE: Growth = Growth { power: 1.0, hoped_share: 0.1 };
/// In real mixtures, steps of 2, 4, 8 and 16 tokens touch 1.6, 2.6, 3.9 and 5.6 times one token's
/// experts, and reading those is about half of a step.
const MIXTURE: Growth = Growth { power: 0.63, hoped_share: 0.5 };

/// However flat the curve seems, padding does not go on for ever.
const LEAST_WASTE_MS: f64 = 0.1;

#[derive(Default)]
pub struct Costs {
    /// By depth class and width.
    measured: BTreeMap<(u32, usize), Measured>,
    steps: u64,
    /// The width of the latest step, and for how many steps it has been that.
    streak: (usize, usize),
    /// What it takes to launch a step: the first of a width, the second, and any later one.
    launches: [Measured; 3],
    /// What padding has cost since a step last had none.
    wasted_ms: f64,
    /// Of the step under way.
    is_padded: bool,
    is_mixture: bool,
}

/// From a step's launch until its logits.
#[derive(Clone, Copy)]
pub struct StepTime {
    pub millis: f64,
    /// The part in which the devices waited for the launch.
    pub launch_ms: f64,
}

#[derive(Default)]
struct Measured {
    latest: VecDeque<f64>,
    median: f64,
    at_step: u64,
}

/// Milliseconds by width, at one depth.
pub struct Curve {
    points: Vec<(usize, f64)>,
    growth: Growth,
    latest_width: usize,
    /// For a new width llama.cpp builds its graph anew, and CUDA then has to capture that.
    change_ms: f64,
    wasted_ms: f64,
}

impl StepTime {
    /// For a step whose launch costs the same whatever came before it.
    pub fn whole(millis: f64) -> Self {
        Self { millis, launch_ms: 0.0 }
    }
}

impl Measured {
    fn add(&mut self, millis: f64, step: u64) {
        self.latest.push_front(millis);
        self.latest.truncate(KEPT);
        let mut sorted = Vec::from(self.latest.clone());
        sorted.sort_by(f64::total_cmp);
        self.median = sorted[(sorted.len() - 1) / 2];
        self.at_step = step;
    }
}

impl Costs {
    pub fn of_a_mixture() -> Self {
        Self { is_mixture: true, ..Self::default() }
    }

    pub fn record(&mut self, depth: usize, width: usize, time: StepTime) {
        self.steps += 1;
        let earlier = if self.streak.0 == width { self.streak.1 } else { 0 };
        self.streak = (width, earlier + 1);
        self.launches[earlier.min(2)].add(time.launch_ms, self.steps);
        // A change of width is counted by itself.
        let extra_ms = if earlier < 2 { time.launch_ms - self.launches[2].median } else { 0.0 };
        self.measured.retain(|_, measured| measured.at_step + LIFETIME > self.steps);
        // Padding needs no further experts, so it would make its width seem cheap.
        if std::mem::take(&mut self.is_padded) && self.is_mixture {
            return;
        }
        let measured = self.measured.entry((class(depth), width)).or_default();
        measured.add(time.millis - extra_ms.max(0.0), self.steps);
    }

    /// For a step that needs `width`, and has been padded to `padded`.
    pub fn count_padding(&mut self, curve: &Curve, width: usize, padded: usize) {
        self.is_padded = padded > width;
        self.wasted_ms = if self.is_padded { self.wasted_ms + curve.waste_ms(width) } else { 0.0 };
    }

    /// `None` until a step of exactly `plain_width` has been measured, to compare the others with.
    pub fn curve(&self, depth: usize, plain_width: usize) -> Option<Curve> {
        let known = self.measured.range((class(depth), plain_width)..(class(depth) + 1, 0));
        let mut points: Vec<_> =
            known.map(|(&(_, width), measured)| (width, measured.median)).collect();
        let &(_, plain) = points.first().filter(|(width, _)| *width == plain_width)?;
        // A step costs no more than any wider one, but never less than a plain one.
        let mut ceiling = f64::INFINITY;
        for (_, millis) in points[1..].iter_mut().rev() {
            ceiling = millis.max(plain).min(ceiling);
            *millis = ceiling;
        }
        let [first, second, later] = self.launches.each_ref().map(|launch| launch.median);
        let change_ms = (first - later).max(0.0) + (second - later).max(0.0);
        let growth = if self.is_mixture { MIXTURE } else { DENSE };
        Some(Curve {
            points,
            growth,
            latest_width: self.streak.0,
            change_ms,
            wasted_ms: self.wasted_ms,
        })
    }
}

impl Curve {
    /// Along its growth between the measured widths, and beyond them along their trend. That
    /// leaves out the plain step if it can, since quantised KV has a wide step pay for a copy of it.
    pub fn millis(&self, width: usize) -> f64 {
        let first = self.points[usize::from(self.points.len() > 2)];
        let last = self.points[self.points.len() - 1];
        let around = self.points.windows(2).find(|pair| width <= pair[1].0);
        let (from, to) = around.map_or((first, last), |pair| (pair[0], pair[1]));
        let load = |width: usize| (width as f64).powf(self.growth.power);
        let slope = if to.0 == from.0 {
            self.growth.hoped_share * from.1 / load(from.0)
        } else {
            (to.1 - from.1) / (load(to.0) - load(from.0))
        };
        from.1 + slope * (load(width) - load(from.0))
    }

    /// The latest width, if a step that needs only this one should keep to it. That holds until the
    /// padding has cost as much as leaving the width and coming back would.
    pub fn padded(&self, width: usize) -> Option<usize> {
        let is_worth_it = || self.wasted_ms + self.waste_ms(width) < 2.0 * self.change_ms;
        (self.latest_width > width && is_worth_it()).then_some(self.latest_width)
    }

    fn waste_ms(&self, width: usize) -> f64 {
        (self.millis(self.latest_width) - self.millis(width)).max(LEAST_WASTE_MS)
    }

    /// What a step of this width costs beside that, if plain steps have to be taken up again after it.
    pub fn detour_ms(&self, width: usize) -> f64 {
        match self.latest_width {
            latest if latest == width => 0.0,
            latest if latest == self.points[0].0 => 2.0 * self.change_ms,
            _ => self.change_ms,
        }
    }
}

/// Depths up to twice each other cost much the same.
fn class(depth: usize) -> u32 {
    depth.max(512).ilog2()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mixtures_steps_cost_by_the_experts_that_they_touch() {
        let millis = |touched: f64| 10.0 + 10.0 * touched;
        let mut costs = Costs::of_a_mixture();
        costs.record(0, 1, StepTime::whole(millis(1.0)));
        let expect = |costs: &Costs| {
            for (width, touched) in [(2, 1.6), (4, 2.6), (8, 3.9), (16, 5.6)] {
                let share = costs.curve(0, 1).unwrap().millis(width) / millis(touched);
                assert!((0.9..1.12).contains(&share), "{width}: {share}");
            }
        };
        expect(&costs);
        costs.record(0, 2, StepTime::whole(millis(1.6)));
        expect(&costs);
        costs.count_padding(&costs.curve(0, 1).unwrap(), 1, 8);
        costs.record(0, 8, StepTime::whole(millis(1.0)));
        expect(&costs);
    }
}
