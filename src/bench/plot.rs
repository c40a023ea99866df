//! Line charts as SVG: a panel for each figure, over one shared x axis.

use std::path::Path;

use anyhow::{Context as _, Result};
use plotters::prelude::*;

const PANEL_HEIGHT: u32 = 230;
const LEGEND_ROW_HEIGHT: u32 = 20;
const INKS: [RGBColor; 5] = [
    RGBColor(31, 90, 166),
    RGBColor(213, 94, 0),
    RGBColor(0, 135, 100),
    RGBColor(170, 80, 140),
    RGBColor(90, 90, 90),
];

pub struct Panel {
    pub title: &'static str,
    /// Every panel has the same lines in the same order, so one legend names them.
    pub lines: Vec<Line>,
}

pub struct Line {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

pub fn write(path: &Path, title: &str, x_title: &str, panels: &[Panel]) -> Result<()> {
    let mut svg = String::new();
    draw(&mut svg, title, x_title, panels)?;
    std::fs::write(path, svg).with_context(|| format!("cannot write {}", path.display()))
}

fn draw(svg: &mut String, title: &str, x_title: &str, panels: &[Panel]) -> Result<()> {
    let named = panels.first().map_or(&[][..], |panel| &panel.lines);
    let legend_height = if named.len() > 1 { LEGEND_ROW_HEIGHT * named.len() as u32 } else { 0 };
    let height = 60 + legend_height + PANEL_HEIGHT * panels.len() as u32;
    let page = SVGBackend::with_string(svg, (820, height)).into_drawing_area();
    page.fill(&WHITE)?;
    // The legend has a strip of its own, where it can hide no point.
    let (legend, charts) = page
        .margin(12, 4, 8, 28)
        .titled(title, ("sans-serif", 24))?
        .split_vertically(legend_height);
    if legend_height > 0 {
        for (at, line) in named.iter().enumerate() {
            let y = (LEGEND_ROW_HEIGHT * at as u32) as i32 + 12;
            legend.draw(&PathElement::new([(76, y), (100, y)], ink(at).stroke_width(3)))?;
            legend.draw(&Text::new(&*line.name, (108, y - 6), ("sans-serif", 15)))?;
        }
    }
    for (area, panel) in charts.split_evenly((panels.len(), 1)).iter().zip(panels) {
        // Both axes start at zero, so that a slope means what it seems to.
        let points = panel.lines.iter().flat_map(|line| &line.points);
        let (right, top) =
            points.fold((1.0, f64::EPSILON), |(right, top), &(x, y)| (x.max(right), y.max(top)));
        let mut chart = ChartBuilder::on(area)
            .margin_top(14)
            .x_label_area_size(44)
            .y_label_area_size(76)
            .build_cartesian_2d(0.0..right * 1.02, 0.0..top * 1.12)?;
        chart
            .configure_mesh()
            .x_desc(x_title)
            .y_desc(panel.title)
            .label_style(("sans-serif", 15))
            .x_label_formatter(&|x| format!("{x:.0}"))
            .y_label_formatter(&|y| if top < 10.0 { format!("{y:.2}") } else { format!("{y:.0}") })
            .y_labels(6)
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.1))
            .draw()?;
        for (at, line) in panel.lines.iter().enumerate() {
            let style = ink(at).filled().stroke_width(2);
            chart.draw_series(LineSeries::new(line.points.clone(), style).point_size(3))?;
        }
    }
    Ok(page.present()?)
}

/// Past the chosen ones, each hue is a golden angle from the last.
fn ink(line: usize) -> RGBAColor {
    let further = || HSLColor(line as f64 * 0.382 % 1.0, 0.8, [0.25, 0.6][line % 2]).to_rgba();
    INKS.get(line).map_or_else(further, Color::to_rgba)
}
