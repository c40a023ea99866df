//! Line charts as SVG: a panel for each figure, over one shared x axis.

use std::path::Path;

use anyhow::{Context as _, Result};
use plotters::prelude::*;

const PANEL_HEIGHT: u32 = 230;
const INKS: [RGBColor; 5] = [
    RGBColor(31, 90, 166),
    RGBColor(213, 94, 0),
    RGBColor(0, 135, 100),
    RGBColor(170, 80, 140),
    RGBColor(90, 90, 90),
];

pub struct Panel {
    pub title: &'static str,
    /// Every panel has the same lines in the same order, so only the first shows their names.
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
    let page = SVGBackend::with_string(svg, (820, 60 + PANEL_HEIGHT * panels.len() as u32))
        .into_drawing_area();
    page.fill(&WHITE)?;
    let areas = page
        .margin(12, 4, 8, 28)
        .titled(title, ("sans-serif", 24))?
        .split_evenly((panels.len(), 1));
    for (at, (area, panel)) in areas.iter().zip(panels).enumerate() {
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
        for (line, &ink) in panel.lines.iter().zip(INKS.iter().cycle()) {
            let series =
                LineSeries::new(line.points.clone(), ink.filled().stroke_width(2)).point_size(3);
            let sample = move |(x, y)| PathElement::new([(x, y), (x + 18, y)], ink.stroke_width(2));
            chart.draw_series(series)?.label(&line.name).legend(sample);
        }
        if at == 0 && panel.lines.len() > 1 {
            let mut legend = chart.configure_series_labels();
            legend
                .position(SeriesLabelPosition::LowerRight)
                .label_font(("sans-serif", 15))
                .background_style(WHITE.mix(0.85))
                .draw()?;
        }
    }
    Ok(page.present()?)
}
