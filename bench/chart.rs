//! The ratios as bars, each with its spread.

use std::path::Path;

use plotters::prelude::*;

use crate::Result;
use crate::versus::Ratio;

const ROW_HEIGHT: u32 = 22;
const BAR: RGBColor = RGBColor(0x3b, 0x75, 0xaf);

pub fn draw(path: &Path, ratios: &[Ratio]) -> Result<()> {
    let rows = u32::try_from(ratios.len())?;
    let area = SVGBackend::new(path, (1100, 90 + ROW_HEIGHT * rows)).into_drawing_area();
    area.fill(&WHITE)?;
    let widest = ratios
        .iter()
        .map(|ratio| ratio.spread.greatest)
        .fold(2.0, f64::max)
        * 1.05;
    let height = f64::from(rows);
    let mut chart = ChartBuilder::on(&area)
        .margin(15)
        .margin_left(620)
        .x_label_area_size(40)
        .build_cartesian_2d(0.0..widest, 0.0..height)?;
    let mut mesh = chart.configure_mesh();
    mesh.disable_y_mesh()
        .max_light_lines(0)
        .x_desc("Handfast's rate over its peer's")
        .draw()?;
    for (
        row,
        Ratio {
            case,
            ours,
            peer,
            spread,
        },
    ) in (0..rows).rev().zip(ratios)
    {
        let middle = f64::from(row) + 0.5;
        let bar = [(0.0, middle - 0.35), (spread.median, middle + 0.35)];
        chart.draw_series([Rectangle::new(bar, BAR.filled())])?;
        chart.draw_series([PathElement::new(
            [(spread.least, middle), (spread.greatest, middle)],
            BLACK,
        )])?;
        let label = format!("{:.2}x  {case}: {ours}, against {peer}", spread.median);
        let (_, y) = chart.backend_coord(&(0.0, middle));
        area.draw(&Text::new(label, (10, y - 6), ("sans-serif", 14)))?;
    }
    chart.draw_series([PathElement::new([(1.0, 0.0), (1.0, height)], RED)])?;
    Ok(area.present()?)
}
