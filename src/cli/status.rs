//! How a command ends: its exit status, and the one line that says why.

use std::process::ExitCode;

use anyhow::Result;

use super::output::{ReaderGone, warn};

const BAD_USAGE: u8 = 2;

/// A mistake in the command line.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadUsage(pub crate::api::Error);

pub fn exit_status(outcome: Result<ExitCode>) -> ExitCode {
    match outcome {
        Ok(status) => status,
        // Whoever reads our output, as `head` does, has had enough.
        Err(error) if error.is::<ReaderGone>() => ExitCode::SUCCESS,
        Err(error) => {
            warn(&format!("{error:#}"));
            if error.is::<BadUsage>() {
                BAD_USAGE.into()
            } else {
                ExitCode::FAILURE
            }
        }
    }
}
