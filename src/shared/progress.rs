//! Progress bars on standard error. They draw only on a terminal.

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

pub fn bytes(label: &str, total: u64) -> ProgressBar {
    bar(label, total, "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")
}

pub fn count(label: &str, total: usize) -> ProgressBar {
    bar(label, total as u64, "{msg} {wide_bar} {pos}/{len} {eta}")
}

/// It appears when it is given a place to draw.
pub fn hidden_count(label: &str) -> ProgressBar {
    let bar = count(label, 0);
    bar.set_draw_target(ProgressDrawTarget::hidden());
    bar
}

fn bar(label: &str, total: u64, template: &str) -> ProgressBar {
    ProgressBar::new(total)
        .with_style(ProgressStyle::with_template(template).expect("the templates above are valid"))
        .with_message(label.to_owned())
        .with_finish(ProgressFinish::AndClear)
}
