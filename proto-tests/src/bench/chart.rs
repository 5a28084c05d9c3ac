//! The comparison as an SVG: a panel of bars for each row, each on a linear scale of its own.

use super::report::{Table, Value};

const PANEL: (usize, usize) = (440, 92);
const MARGIN: usize = 16;
const BAR_PITCH: usize = 19;
const NAME_WIDTH: usize = 112;
const LONGEST_BAR: f64 = 185.0;
/// ikeep's, then the peers'.
const COLOURS: [&str; 3] = ["#0b6bcb", "#8a939c", "#b9c0c7"];

pub(super) fn draw(table: &Table) -> String {
    let width = 2 * (MARGIN + PANEL.0);
    let height = 2 * MARGIN + table.rows.len().div_ceil(2) * PANEL.1 + BAR_PITCH;
    let panels: String = (table.rows.iter().enumerate())
        .map(|(index, (row, cells))| {
            let (x, y) = (MARGIN + index % 2 * PANEL.0, MARGIN + index / 2 * PANEL.1);
            let (row, bars) = (row.replace('`', ""), bars(&table.columns, cells));
            format!(
                "<g transform='translate({x} {y})'>\n\
                 <text y='13' font-weight='bold'>{row}</text>\n{bars}</g>\n"
            )
        })
        .collect();
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' \
         font-family='sans-serif' font-size='13' fill='#1c2024'>\n\
         <rect width='{width}' height='{height}' fill='white'/>\n{panels}\
         <text x='{MARGIN}' y='{}' fill='#5c656e'>Shorter is better, except for throughput. \
         Each panel has a linear scale of its own.</text>\n</svg>\n",
        height - MARGIN
    )
}

fn bars(names: &[String], cells: &[Option<Value>]) -> String {
    let most = (cells.iter().flatten()).fold(0.0, |most, it| it.number.max(most));
    let present = (names.iter().zip(COLOURS).zip(cells))
        .filter_map(|((name, colour), cell)| Some((name, colour, (*cell)?)));
    (present.enumerate())
        .map(|(line, (name, colour, value))| {
            let length = (value.number / most * LONGEST_BAR).max(1.0);
            let (top, end) = (21 + line * BAR_PITCH, NAME_WIDTH + length as usize + 6);
            let baseline = top + 12;
            format!(
                "<text y='{baseline}'>{name}</text>\
                 <rect x='{NAME_WIDTH}' y='{top}' width='{length:.1}' height='15' fill='{colour}'/>\
                 <text x='{end}' y='{baseline}'>{value}</text>\n"
            )
        })
        .collect()
}
