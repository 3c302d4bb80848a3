//! The pictures in docs/.

use std::{error::Error, ops::Range, path::Path, time::Duration};

use plotters::{
    coord::{Shift, types::RangedCoordf64},
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};
use tidegate::{Algorithm, GlobalLimiter, ManualClock, Quota};

use crate::report::Measured;

type Drawn = Result<(), Box<dyn Error>>;

const GOOD: RGBColor = RGBColor(11, 107, 138);
const SHORT: RGBColor = RGBColor(204, 102, 0);
const PALE: RGBColor = RGBColor(205, 212, 217);
const FONT: (&str, i32) = ("sans-serif", 15);

/// A chart with one labelled row for each of `labels`, the first on top, and 1 between rows.
fn rows<'a, 'b>(
    area: &'a DrawingArea<SVGBackend<'b>, Shift>,
    labels: &[String],
    label_width: u32,
    (axis, range): (&str, Range<f64>),
    tick: &dyn Fn(&f64) -> String,
) -> Result<
    ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>,
    Box<dyn Error>,
> {
    area.fill(&WHITE)?;
    let mut builder = ChartBuilder::on(area);
    builder.margin(16).x_label_area_size(44).y_label_area_size(label_width);
    let mut chart = builder.build_cartesian_2d(range.clone(), labels.len() as f64 - 0.5..-0.5)?;
    chart
        .configure_mesh()
        .disable_mesh()
        .disable_y_axis()
        .x_desc(axis)
        .x_label_formatter(tick)
        .label_style(FONT)
        .draw()?;
    let style = TextStyle::from(FONT).pos(Pos::new(HPos::Right, VPos::Center));
    for (row, label) in labels.iter().enumerate() {
        let (x, y) = chart.backend_coord(&(range.start, row as f64));
        area.draw_text(label, &style, (x - 10, y))?;
    }
    Ok(chart)
}

/// What each algorithm admits of one burst, from the limiter itself.
pub(crate) fn algorithms(path: &Path) -> Drawn {
    let attempts = (100..300).map(|half_second| f64::from(half_second) / 2.0);
    let admitted = Algorithm::ALL.map(|algorithm| {
        let clock = ManualClock::default();
        let limiter =
            GlobalLimiter::new(Quota::of(algorithm, 10, "1m").unwrap()).clock(clock.clone());
        let passes = |second: &f64| {
            clock.set(Duration::from_secs_f64(*second));
            limiter.check().is_allowed()
        };
        attempts.clone().filter(passes).collect::<Vec<_>>()
    });
    let labels: Vec<_> = Algorithm::ALL
        .iter()
        .zip(&admitted)
        .map(|(name, times)| format!("{name}: {}", times.len()))
        .collect();
    let area = SVGBackend::new(path, (860, 280)).into_drawing_area();
    let mut chart = rows(
        &area,
        &labels,
        140,
        (
            "Seconds. A limit of 10 a minute; a try each half second from 50 to 150; each mark passed.",
            45.0..155.0,
        ),
        &f64::to_string,
    )?;
    chart.draw_series(
        [60.0, 120.0].map(|edge| PathElement::new([(edge, -0.5), (edge, 4.5)], PALE)),
    )?;
    for (row, times) in (0..).map(f64::from).zip(admitted) {
        chart.draw_series([Rectangle::new(
            [(50.0, row - 0.04), (150.0, row + 0.04)],
            PALE.filled(),
        )])?;
        chart.draw_series(
            times.into_iter().map(|at| PathElement::new([(at, row - 0.3), (at, row + 0.3)], GOOD)),
        )?;
    }
    Ok(area.present()?)
}

/// Each ratio as a bar from the line on which the two are level.
pub(crate) fn ratios(path: &Path, measured: &[(&str, &Measured)]) -> Drawn {
    // Positions are in doublings, so that a win and a loss of one size look alike.
    const LONGEST: f64 = 3.0;
    let label =
        |(label, row): &(&str, &Measured)| format!("{label} / {}", row.peer).replace('`', "");
    let labels: Vec<_> = measured.iter().map(label).collect();
    let area = SVGBackend::new(path, (960, 90 + 22 * labels.len() as u32)).into_drawing_area();
    let axis = "Left: the peer is better. Right: Tidegate is. Bars stop at 8×.";
    let times = |doublings: &f64| format!("{}×", doublings.abs().exp2());
    let mut chart = rows(&area, &labels, 410, (axis, -LONGEST - 0.9..LONGEST + 0.9), &times)?;
    for (row, (_, measured)) in (0..).map(f64::from).zip(measured) {
        let doublings = measured.ratio().log2();
        let end = doublings.clamp(-LONGEST, LONGEST);
        let (colour, side) = if end < 0.0 { (SHORT, HPos::Right) } else { (GOOD, HPos::Left) };
        chart.draw_series([Rectangle::new(
            [(0.0, row - 0.32), (end, row + 0.32)],
            colour.filled(),
        )])?;
        chart.draw_series([Text::new(
            format!("{:.2}×", doublings.abs().exp2()),
            (end + 0.08_f64.copysign(end), row),
            TextStyle::from(FONT).pos(Pos::new(side, VPos::Center)),
        )])?;
    }
    chart
        .draw_series([PathElement::new([(0.0, -0.5), (0.0, labels.len() as f64 - 0.5)], BLACK)])?;
    Ok(area.present()?)
}
