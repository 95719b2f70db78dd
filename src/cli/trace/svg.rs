//! The picture of a trace: time across and address up, with throughput and latency beneath.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::bins::{Bins, COLUMNS, Column, ROWS};
use crate::api::{TraceHeader, human_size, one_line};
use crate::cli::stats::human_time;

const LEFT: usize = 80;
const CELL_WIDTH: usize = 4;
const CELL_HEIGHT: usize = 3;
const WIDTH: usize = COLUMNS * CELL_WIDTH;
/// The top and the height of each panel.
const MAP: (usize, usize) = (84, ROWS * CELL_HEIGHT);
const THROUGHPUT: (usize, usize) = (MAP.0 + MAP.1 + 34, 90);
const LATENCY: (usize, usize) = (THROUGHPUT.0 + THROUGHPUT.1 + 34, 90);
const HEIGHT: usize = LATENCY.0 + LATENCY.1 + 36;

/// In the order of `bins::KINDS`. Orange and blue stay apart for readers who are colour-blind.
const COLOURS: [&str; 3] = ["#c8c8c8", "#e66100", "#1a66d6"];
const FAILURE_COLOUR: &str = "#000";
/// The largest command of each size class, its name, and its marks' thickness and opacity.
const SIZE_CLASSES: [(u64, &str, f64, f64); 3] = [
    (16 << 10, "up to 16K", 1.5, 0.6),
    (256 << 10, "up to 256K", 2.2, 0.8),
    (u64::MAX, "larger", 3.0, 1.0),
];

fn escape(text: &str) -> String {
    one_line(text)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}

struct Canvas(String);

impl Canvas {
    fn text(&mut self, x: usize, y: usize, attributes: &str, text: &str) {
        let _ = writeln!(
            self.0,
            r#"<text x="{x}" y="{y}" {attributes}>{}</text>"#,
            escape(text)
        );
    }

    fn path(&mut self, outline: &str, colour: &str, thickness: f64, opacity: f64) {
        let _ = writeln!(
            self.0,
            r#"<path d="{outline}" fill="none" stroke="{colour}" stroke-width="{thickness}" opacity="{opacity}"/>"#
        );
    }

    /// A frame with evenly spaced labels, from the bottom to the top.
    fn panel(&mut self, (top, height): (usize, usize), title: &str, labels: &[String]) {
        self.text(LEFT, top - 7, r#"font-weight="bold""#, title);
        for (index, label) in labels.iter().enumerate() {
            let y = top + height - height * index / (labels.len() - 1);
            self.path(&format!("M{LEFT} {y}h{WIDTH}"), "#e4e4e4", 1.0, 1.0);
            self.text(LEFT - 8, y + 4, r#"text-anchor="end""#, label);
        }
        self.path(&format!("M{LEFT} {top}v{height}h{WIDTH}"), "#888", 1.0, 1.0);
    }

    /// `share` gives a column's height, from 0 to 1. The line breaks where it gives none.
    fn line(
        &mut self,
        (top, height): (usize, usize),
        columns: &[Column],
        colour: &str,
        share: impl Fn(&Column) -> Option<f64>,
    ) {
        let (mut outline, mut joined) = (String::new(), false);
        for (at, share) in columns.iter().map(share).enumerate() {
            if let Some(y) =
                share.map(|share| (top + height) as f64 - share.clamp(0.0, 1.0) * height as f64)
            {
                let start = if joined {
                    "V".to_owned()
                } else {
                    format!("M{} ", LEFT + at * CELL_WIDTH)
                };
                let _ = write!(outline, "{start}{y:.1}h{CELL_WIDTH}");
            }
            joined = share.is_some();
        }
        self.path(&outline, colour, 1.5, 1.0);
    }

    fn legend(&mut self, bins: &Bins) {
        let kinds = [(2, "reads"), (1, "writes"), (0, "discards")].map(|(kind, name)| {
            (
                format!("{name}: {}", bins.counts[kind]),
                COLOURS[kind],
                8.0,
                1.0,
            )
        });
        // With these the counts add up to the title's.
        let others = bins.commands() - bins.counts.iter().sum::<u64>();
        let others = (format!("other, not drawn: {others}"), "none", 8.0, 1.0);
        let failures = (bins.failures > 0).then(|| {
            (
                format!("of all, failed: {}", bins.failures),
                FAILURE_COLOUR,
                8.0,
                1.0,
            )
        });
        let sizes = SIZE_CLASSES
            .map(|(_, name, thickness, opacity)| (name.to_owned(), "#444", thickness, opacity));
        let counts: Vec<_> = kinds.into_iter().chain([others]).chain(failures).collect();
        for (mut x, y, items) in [
            (LEFT, 46, &counts[..]),
            (LEFT + 100, MAP.0 - 11, &sizes[..]),
        ] {
            for (name, colour, thickness, opacity) in items {
                self.path(&format!("M{x} {y}h14"), colour, *thickness, *opacity);
                self.text(x + 19, y + 4, "", name);
                x += 36 + name.len() * 7;
            }
        }
    }

    /// One path for each kind and size, with a stroke for each run of cells in a row.
    fn map(&mut self, bins: &Bins) {
        let columns: Vec<_> = (0..COLUMNS).map(|at| bins.column(at)).collect();
        let mut outlines = BTreeMap::<(usize, usize), String>::new();
        for (row, layer) in
            (0..ROWS).flat_map(|row| (0..=COLOURS.len()).map(move |layer| (row, layer)))
        {
            let class = |cells: &[super::bins::Cell; ROWS]| match cells[row].largest.get(layer) {
                Some(&bytes) => SIZE_CLASSES
                    .iter()
                    .position(|&(most, ..)| bytes <= most)
                    .filter(|_| bytes > 0),
                None => cells[row].failed.then_some(SIZE_CLASSES.len() - 1),
            };
            // Reads sit a little lower than writes, so that both show where they mix.
            let y = (MAP.0 + MAP.1 - row * CELL_HEIGHT) as f64 - [1.5, 2.2, 0.8, 1.5][layer];
            let mut x = LEFT;
            for run in columns.chunk_by(|left, right| class(left) == class(right)) {
                if let Some(class) = class(&run[0]) {
                    let _ = write!(
                        outlines.entry((layer, class)).or_default(),
                        "M{x} {y:.1}h{}",
                        run.len() * CELL_WIDTH
                    );
                }
                x += run.len() * CELL_WIDTH;
            }
        }
        for ((layer, class), outline) in outlines {
            let (_, _, thickness, opacity) = SIZE_CLASSES[class];
            self.path(
                &outline,
                COLOURS.get(layer).unwrap_or(&FAILURE_COLOUR),
                thickness,
                opacity,
            );
        }
    }

    fn throughput(&mut self, bins: &Bins) {
        let column_seconds = bins.duration.as_secs_f64() / COLUMNS as f64;
        let peaks = bins
            .columns
            .iter()
            .map(|column| column.bytes[1].max(column.bytes[2]));
        let mut peaks: Vec<_> = peaks.filter(|&bytes| bytes > 0).collect();
        peaks.sort_unstable();
        // One WRITE SAME would flatten all the rest, so the highest few columns may go off the scale.
        let busiest = peaks
            .iter()
            .rev()
            .nth(peaks.len() / 30)
            .copied()
            .unwrap_or(0);
        let top = ((busiest as f64 / column_seconds) as u64)
            .clamp(1024, 1 << 62)
            .next_power_of_two();
        self.panel(
            THROUGHPUT,
            "Throughput",
            &[0, top / 2, top].map(|rate| format!("{}/s", human_size(rate))),
        );
        for kind in [1, 2] {
            self.line(THROUGHPUT, &bins.columns, COLOURS[kind], |column| {
                Some(column.bytes[kind] as f64 / column_seconds / top as f64)
            });
        }
    }

    fn latency(&mut self, bins: &Bins) {
        let worst = bins
            .columns
            .iter()
            .map(|column| column.worst_latency_ns)
            .max()
            .unwrap_or(0);
        let decades = (worst.max(1000).ilog10() - 1) as i32;
        let labels: Vec<_> = (0..=decades)
            .map(|decade| human_time(10f64.powi(decade - 1)).replace(".0", ""))
            .collect();
        self.panel(
            LATENCY,
            "Latency in the daemon: mean (dark) and worst (light)",
            &labels,
        );
        let share = |nanoseconds: u64| (nanoseconds as f64 / 100.0).log10() / f64::from(decades);
        self.line(LATENCY, &bins.columns, "#b9a7d6", |column| {
            (column.commands > 0).then(|| share(column.worst_latency_ns))
        });
        self.line(LATENCY, &bins.columns, "#4b2a85", |column| {
            column
                .total_latency_ns
                .checked_div(column.commands)
                .map(share)
        });
    }
}

pub fn draw(header: &TraceHeader, bins: &Bins, dropped: u64) -> String {
    let width = LEFT + WIDTH + 30;
    let mut canvas = Canvas(format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {HEIGHT}" width="{width}" height="{HEIGHT}" font-family="sans-serif" font-size="12" fill="#222">
<rect width="{width}" height="{HEIGHT}" fill="#fff"/>
"##
    ));
    let commands = bins.commands();
    let title = format!(
        "{} ({}, serial {}): {commands} commands, {dropped} dropped{}",
        header.name,
        human_size(header.size),
        header.serial,
        header
            .throttle
            .as_ref()
            .map_or(String::new(), |words| format!(", {words}"))
    );
    canvas.text(LEFT, 26, r#"font-size="15" font-weight="bold""#, &title);
    canvas.legend(bins);
    canvas.panel(
        MAP,
        "Address",
        &[0, 1, 2, 3, 4].map(|quarter| human_size(bins.row_bytes * ROWS as u64 / 4 * quarter)),
    );
    canvas.map(bins);
    canvas.throughput(bins);
    canvas.latency(bins);
    for tenth in 0..=10 {
        let seconds = format!("{:.3}", bins.duration.as_secs_f64() * tenth as f64 / 10.0);
        let label = format!("{}s", seconds.trim_end_matches('0').trim_end_matches('.'));
        canvas.text(
            LEFT + WIDTH * tenth / 10,
            HEIGHT - 18,
            r#"text-anchor="middle""#,
            &label,
        );
    }
    canvas.0 + "</svg>\n"
}

#[cfg(test)]
mod tests {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    use std::time::Duration;

    use super::*;
    use crate::api::Traced;
    use crate::cli::trace::bins::KINDS;

    fn random(seed: u64, position: u64) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one((seed, position))
    }

    #[test]
    fn millions_of_commands_make_a_small_picture_and_text_stays_text() {
        let mut bins = Bins::new(Duration::from_secs(2), 512);
        for index in 0..2_000_000 {
            let (lba, blocks) = (random(1, index) % (1 << 31), 1 << (random(2, index) % 12));
            bins.add(&Traced {
                start_ns: index * 1000,
                latency_ns: 900,
                lba,
                blocks,
                kind: KINDS[index as usize % 3],
                good: true,
            });
        }
        bins.add(&Traced {
            start_ns: u64::MAX,
            latency_ns: 0,
            lba: u64::MAX,
            blocks: 9,
            kind: KINDS[1],
            good: false,
        });
        bins.add(&Traced {
            start_ns: 0,
            latency_ns: 0,
            lba: 0,
            blocks: 0,
            kind: scsi::Kind::Flush,
            good: false,
        });
        let picture = draw(
            &TraceHeader {
                name: "d".into(),
                serial: "a<b>&\"c".into(),
                size: 1 << 40,
                block_size: 512,
                throttle: None,
            },
            &bins,
            7,
        );
        assert!(picture.len() < 512 << 10, "{} bytes", picture.len());
        assert!(picture.contains("serial a&lt;b&gt;&amp;&quot;c): 2000002 commands, 7 dropped"));
        for count in [
            "reads: 666666",
            "writes: 666668",
            "discards: 666667",
            "drawn: 1",
            "failed: 2",
        ] {
            assert!(picture.contains(&format!("{count}<")), "{count}");
        }
    }
}
