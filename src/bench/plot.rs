//! Line charts as SVG: a panel for each figure, over one shared x axis.

use std::path::Path;

use anyhow::{Context as _, Result};
use plotters::prelude::*;

const PANEL_HEIGHT: u32 = 230;
const INK: RGBColor = RGBColor(31, 90, 166);

pub struct Panel {
    pub title: &'static str,
    pub points: Vec<(f64, f64)>,
}

pub fn write(path: &Path, title: &str, x_title: &str, panels: &[Panel]) -> Result<()> {
    let mut svg = String::new();
    draw(&mut svg, title, x_title, panels)?;
    std::fs::write(path, svg).with_context(|| format!("cannot write {}", path.display()))
}

fn draw(svg: &mut String, title: &str, x_title: &str, panels: &[Panel]) -> Result<()> {
    let page = SVGBackend::with_string(svg, (820, 60 + PANEL_HEIGHT * panels.len() as u32))
        .into_drawing_area();
    page.fill(&WHITE)?;
    let areas = page
        .margin(12, 4, 8, 28)
        .titled(title, ("sans-serif", 24))?
        .split_evenly((panels.len(), 1));
    for (area, panel) in areas.iter().zip(panels) {
        // Both axes start at zero, so that a slope means what it seems to.
        let (right, top) = panel
            .points
            .iter()
            .fold((1.0, f64::EPSILON), |(right, top), &(x, y)| (x.max(right), y.max(top)));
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
        chart.draw_series(
            LineSeries::new(panel.points.clone(), INK.filled().stroke_width(2)).point_size(3),
        )?;
    }
    Ok(page.present()?)
}
