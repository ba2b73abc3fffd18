//! A run as a picture: throughput, faults and branches in doubt, over one time axis.

use std::io;

use plotters::coord::Shift;
use plotters::prelude::*;

use super::Report;
use super::history::Activity;
use super::observer::Doubts;

type Panel<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), DrawingAreaErrorKind<io::Error>>;

const SIZE: (u32, u32) = (1200, 860);
const FONT: (&str, u32) = ("sans-serif", 17);
const LABEL_WIDTH: u32 = 190;
const INK: RGBColor = RGBColor(31, 97, 168);
const ALARM: RGBColor = RGBColor(196, 58, 49);

pub(super) fn draw(report: &Report, activity: &Activity, doubts: &Doubts) -> io::Result<()> {
    let path = report.timeline();
    let page = SVGBackend::new(&path, SIZE).into_drawing_area();
    let handled = activity.handled.iter().enumerate();
    let handled: Vec<_> = handled
        .map(|(second, &count)| (second as f64 + 0.5, count))
        .collect();
    let in_doubt: Vec<_> = doubts
        .counts
        .iter()
        .map(|(at, count)| (at.as_secs_f64(), *count as u64))
        .collect();
    let end = in_doubt
        .iter()
        .chain(&handled)
        .map(|(at, _)| *at)
        .fold(1.0, f64::max);
    let paint = || -> Drawn {
        page.fill(&WHITE)?;
        let (top, rest) = page.titled(&report.title(), FONT)?.split_vertically(220);
        let (middle, bottom) = rest.split_vertically(410);
        curve(&top, "Messages a second", end, &handled)?;
        faults(&middle, end, report, activity)?;
        curve(&bottom, "Branches in doubt", end, &in_doubt)?;
        page.present()
    };
    paint().map_err(io::Error::other)
}

fn frame<'a, 'b>(panel: &'a Panel<'b>, caption: &str) -> ChartBuilder<'a, 'static, SVGBackend<'b>> {
    let mut builder = ChartBuilder::on(panel);
    builder
        .caption(caption, FONT)
        .margin(10)
        .x_label_area_size(25)
        .y_label_area_size(LABEL_WIDTH);
    builder
}

fn seconds(at: &f64) -> String {
    format!("{at:.0} s")
}

fn curve(panel: &Panel<'_>, caption: &str, end: f64, points: &[(f64, u64)]) -> Drawn {
    let top = points
        .iter()
        .map(|(_, value)| *value)
        .max()
        .unwrap_or_default()
        + 1;
    let mut chart = frame(panel, caption).build_cartesian_2d(0.0..end, 0..top)?;
    chart
        .configure_mesh()
        .max_light_lines(1)
        .y_labels(5)
        .x_label_formatter(&seconds)
        .draw()?;
    chart
        .draw_series(LineSeries::new(points.iter().copied(), INK.stroke_width(2)))
        .map(drop)
}

fn faults(panel: &Panel<'_>, end: f64, report: &Report, activity: &Activity) -> Drawn {
    let names: Vec<_> = report.faults.keys().rev().collect();
    let rows = names.len() as i32;
    let mut chart = frame(panel, "Faults").build_cartesian_2d(0.0..end, -1..rows)?;
    let label = |row: &i32| {
        let name = usize::try_from(*row).ok().and_then(|row| names.get(row));
        name.map(ToString::to_string).unwrap_or_default()
    };
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(1)
        .y_labels(names.len() + 2)
        .y_label_formatter(&label)
        .x_label_formatter(&seconds)
        .draw()?;
    let marks = activity.faults.iter().filter_map(|(at, fault)| {
        let row = names.iter().position(|name| **name == fault.name())?;
        Some(Circle::new(
            (at.as_secs_f64(), row as i32),
            3,
            ALARM.filled(),
        ))
    });
    chart.draw_series(marks).map(drop)
}
