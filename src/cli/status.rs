//! How a command ends: its exit status, and the one line that says why.

use std::io::Write;
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;

use super::output::{ReaderGone, shorten, warn};
use crate::api::{Error, ErrorKind};

const BAD_USAGE: u8 = 2;
/// Unlike a refusal, it follows a change.
const NOT_MOUNTED: u8 = 3;

/// A mistake in the command line.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadUsage(pub Error);

static ERRORS_AS_JSON: AtomicBool = AtomicBool::new(false);

pub fn print_errors_as_json() {
    ERRORS_AS_JSON.store(true, Relaxed);
}

pub fn print_error(error: &anyhow::Error) {
    let mut said = Error::from_chain(&**error);
    if error.is::<BadUsage>() {
        said.kind = ErrorKind::Invalid;
    }
    if super::doctor::is_cured_by_vm(&said) {
        said.message += super::doctor::USE_VM;
    }
    if ERRORS_AS_JSON.load(Relaxed) {
        said.message = shorten(&said.message);
        let _ = writeln!(std::io::stderr(), "{}", serde_json::json!(said));
    } else {
        warn(&said.message);
    }
}

pub fn exit_status(outcome: Result<ExitCode>) -> ExitCode {
    match outcome {
        Ok(status) => status,
        // Whoever reads our output, as `head` does, has had enough.
        Err(error) if error.is::<ReaderGone>() => ExitCode::SUCCESS,
        Err(error) => {
            print_error(&error);
            if error.is::<BadUsage>() {
                BAD_USAGE.into()
            } else if Error::from_chain(&*error).kind == ErrorKind::NotMounted {
                NOT_MOUNTED.into()
            } else {
                ExitCode::FAILURE
            }
        }
    }
}
