//! `trace`: each command as a line or as JSON, or a picture of them all.

mod bins;
mod svg;

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use scsi::Kind;

use super::args::TraceArgs;
use super::connect::client;
use super::output::{output_error, progress_bar, warn};
use crate::api::{Frame, Request, TraceHeader, Traced, unpack_trace};
use crate::image::Draft;
use bins::Bins;

fn kind_name(kind: Kind) -> &'static str {
    match kind {
        Kind::Read => "read",
        Kind::Write => "write",
        Kind::Discard => "discard",
        Kind::Flush => "flush",
        Kind::Other => "other",
    }
}

/// Prints commands as they come, so that a long trace needs no memory.
struct Printer<W> {
    out: W,
    json: bool,
    block_size: u64,
    printed: u64,
}

impl<W: Write> Printer<W> {
    fn begin(&mut self, header: &TraceHeader) -> io::Result<()> {
        if !self.json {
            return writeln!(
                self.out,
                "{:>12}  {:7}  {:>14}  {:>9}  {:>11}  STATUS",
                "SECONDS", "KIND", "LBA", "BYTES", "LATENCY/us"
            );
        }
        let fields = serde_json::to_string(header)?;
        write!(
            self.out,
            "{},\"commands\":[",
            fields.strip_suffix('}').unwrap_or(&fields)
        )
    }

    fn print(&mut self, command: &Traced) -> io::Result<()> {
        let (time, latency) = (
            command.start_ns as f64 / 1e9,
            command.latency_ns as f64 / 1e3,
        );
        let (kind, lba, blocks, ok) = (
            kind_name(command.kind),
            command.lba,
            command.blocks,
            command.good,
        );
        let bytes = blocks.saturating_mul(self.block_size);
        self.printed += 1;
        if !self.json {
            return writeln!(
                self.out,
                "{time:12.6}  {kind:7}  {lba:14}  {bytes:9}  {latency:11.1}  {}",
                if ok { "ok" } else { "failed" }
            );
        }
        let comma = if self.printed > 1 { "," } else { "" };
        write!(
            self.out,
            "{comma}\n{{\"time\":{time:.9},\"kind\":\"{kind}\",\"lba\":{lba},\"blocks\":{blocks},\"bytes\":{bytes},\"latency_us\":{latency:.3},\"ok\":{ok}}}"
        )
    }

    fn end(&mut self, dropped: u64) -> io::Result<()> {
        if self.json {
            writeln!(self.out, "\n],\"dropped\":{dropped}}}")?;
        }
        self.out.flush()
    }
}

pub fn record(arguments: &TraceArgs) -> Result<()> {
    let mut connection = client()?.connect()?;
    // A file that cannot be written should be known before the trace, not after it.
    let draft = arguments
        .svg
        .as_deref()
        .map(Draft::new)
        .transpose()
        .context("bad --svg")?;
    let header: TraceHeader = connection.ask(&Request::Trace {
        name: arguments.name.clone(),
        duration: arguments.seconds,
    })?;
    let out = BufWriter::new(io::stdout().lock());
    let mut printer = (arguments.json || draft.is_none()).then(|| Printer {
        out,
        json: arguments.json,
        block_size: header.block_size.into(),
        printed: 0,
    });
    printer
        .iter_mut()
        .try_for_each(|printer| printer.begin(&header))
        .map_err(output_error)?;
    let progress = printer.is_none().then(|| progress_bar("tracing"));
    let mut bins = Bins::new(arguments.seconds, header.block_size);
    let dropped = loop {
        match connection.receive_frame()? {
            Frame::Bytes(_, bytes) => unpack_trace(bytes).try_for_each(|command| {
                bins.add(&command);
                printer
                    .iter_mut()
                    .try_for_each(|printer| printer.print(&command))
            }),
            Frame::End(dropped) => break dropped,
            Frame::Step(_) => Ok(()),
        }
        .and_then(|()| {
            printer
                .iter_mut()
                .try_for_each(|printer| printer.out.flush())
        })
        .map_err(output_error)?;
        progress
            .iter()
            .for_each(|progress| progress.set_position(bins.total_bytes()));
    };
    drop(progress);
    printer
        .iter_mut()
        .try_for_each(|printer| printer.end(dropped))
        .map_err(output_error)?;
    if dropped > 0 {
        warn(&format!(
            "{dropped} commands came faster than they could be passed on, and are missing from the trace"
        ));
    }
    let Some(draft) = draft else { return Ok(()) };
    draft.write(0, svg::draw(&header, &bins, dropped).as_bytes())?;
    draft.commit()
}
