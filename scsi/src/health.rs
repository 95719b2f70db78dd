//! SMART: informational exceptions, the temperature, the age and self-tests.

use crate::command::Command;
use crate::log::{BINARY_LIST, Parameter};
use crate::{Sense, Store, Unit};

/// Degrees Celsius above which the disk warns.
const REFERENCE_TEMPERATURE: u8 = 65;
const NO_TEMPERATURE: u8 = 0xff;
/// The log page has room for this many.
pub const MAX_SELF_TESTS: usize = 20;
pub(crate) const SELF_TEST_PAGE: u8 = 0x10;
const SOLID_STATE_PAGE: u8 = 0x11;
/// The bits of SEND DIAGNOSTIC's second byte that choose a logged self-test.
pub(crate) const SELF_TEST_CODE: u8 = 0xe0;

/// What a unit with [`Model::smart`](crate::Model::smart) says of itself.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Health {
    /// Degrees Celsius, below 255. None is reported as not available.
    pub temperature: Option<u8>,
    /// Report FAILURE PREDICTION THRESHOLD EXCEEDED to whoever asks.
    pub predicts_failure: bool,
    /// Every self-test fails.
    pub fails_self_tests: bool,
}

/// An entry of the self-test log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SelfTest {
    /// SEND DIAGNOSTIC's SELF-TEST CODE.
    pub code: u8,
    /// Its result.
    pub passed: bool,
}

/// How much a unit has been used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Age {
    /// It does not advance by itself.
    pub power_on_hours: u32,
    /// Of a solid-state disk's endurance, in percent.
    pub wear: u8,
}

/// More about an entry of the self-test log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct SelfTestDetail {
    /// The unit's age when it ran.
    pub hours: u16,
    /// The first block that it could not read.
    pub bad_block: Option<u64>,
}

impl Unit {
    /// Takes effect with the next command.
    pub fn set_age(&mut self, age: Age) {
        self.age = age;
    }

    /// One for each of [`Unit::self_tests`].
    pub fn self_test_details(&self) -> &[SelfTestDetail] {
        &self.self_test_details
    }

    /// Brings back an earlier [`Unit::self_test_details`], after [`Unit::restore_self_tests`].
    pub fn restore_self_test_details(&mut self, details: &[SelfTestDetail]) {
        self.self_test_details = details.to_vec();
        self.self_test_details
            .resize(self.self_tests.len(), SelfTestDetail::default());
    }

    /// Takes effect with the next command.
    pub fn set_health(&mut self, health: Health) {
        self.health = health;
    }

    /// The self-test log, newest first.
    pub fn self_tests(&self) -> &[SelfTest] {
        &self.self_tests
    }

    /// Brings back an earlier [`Unit::self_tests`].
    pub fn restore_self_tests(&mut self, tests: &[SelfTest]) {
        self.self_tests = tests[..tests.len().min(MAX_SELF_TESTS)].to_vec();
        self.restore_self_test_details(&[]);
    }

    /// What the informational exceptions mode page lets it report. It does so only on request.
    pub(crate) fn exception(&self) -> Option<Sense> {
        let (health, modes) = (self.health, self.settings.current);
        let is_hot = health.temperature > Some(REFERENCE_TEMPERATURE);
        match () {
            () if !self.config.model.smart => None,
            () if health.predicts_failure && !modes.no_prediction => Some(Sense::FAILURE_PREDICTED),
            () => (is_hot && modes.warnings).then_some(Sense::TEMPERATURE_EXCEEDED),
        }
    }

    /// Every self-test reads the first and the last block, finds any pending defect, and has ended when the command does.
    pub(crate) fn self_test(
        &mut self,
        command: &Command,
        store: &mut impl Store,
    ) -> Result<(), Sense> {
        const SELFTEST: u8 = 0x04;

        let code = command.cdb[1] >> 5;
        let in_background = match (code, command.cdb[1] & SELFTEST != 0) {
            (0, false) => return Ok(()),
            (0, true) => false,
            (1 | 2 | 5 | 6, false) if self.config.model.smart => code < 4,
            // That includes an abort, since no test is ever running.
            _ => return Err(Sense::bad_cdb(1)),
        };
        let mut block = vec![0; self.config.block_size as usize];
        let ends = self.config.blocks().checked_sub(1).map(|last| [0, last]);
        let bad_block = store.defects().pending.first().map(|run| run.start);
        let mut is_readable = |lba| store.read(lba * block.len() as u64, &mut block).is_ok();

        let passed = !self.health.fails_self_tests
            && bad_block.is_none()
            && ends.into_iter().flatten().all(&mut is_readable);
        if code != 0 {
            self.self_tests.insert(0, SelfTest { code, passed });
            self.self_tests.truncate(MAX_SELF_TESTS);
            let hours = self.age.power_on_hours.try_into().unwrap_or(u16::MAX);
            self.self_test_details
                .insert(0, SelfTestDetail { hours, bad_block });
            self.self_test_details.truncate(MAX_SELF_TESTS);
        }
        (passed || in_background)
            .then_some(())
            .ok_or(Sense::SELF_TEST_FAILED)
    }

    pub(crate) fn health_page(&self, code: u8) -> Option<Vec<Parameter>> {
        let temperature = self.health.temperature.unwrap_or(NO_TEMPERATURE);
        let values = match code {
            _ if !self.config.model.smart => return None,
            0x0d => vec![vec![0, temperature], vec![0, REFERENCE_TEMPERATURE]],
            SELF_TEST_PAGE => (0..MAX_SELF_TESTS)
                .map(|index| {
                    self.self_tests.get(index).map_or(vec![0; 16], |test| {
                        log_entry(test, self.self_test_details[index])
                    })
                })
                .collect(),
            SOLID_STATE_PAGE if !self.config.rotational => vec![vec![0, 0, 0, self.age.wear]],
            // The status of background scans, of which none has run.
            0x15 => vec![
                [
                    &self.age.power_on_hours.saturating_mul(60).to_be_bytes()[..],
                    &[0; 8],
                ]
                .concat(),
            ],
            0x2f => {
                let sense = self.exception().unwrap_or(Sense::NO_SENSE);
                vec![vec![sense.asc(), sense.ascq(), temperature, 0]]
            }
            _ => return None,
        };
        let numbered = (u16::from(matches!(code, SELF_TEST_PAGE | SOLID_STATE_PAGE))..).zip(values);
        Some(
            numbered
                .map(|(code, value)| (code, BINARY_LIST, value))
                .collect(),
        )
    }
}

fn log_entry(test: &SelfTest, detail: SelfTestDetail) -> Vec<u8> {
    const FIRST_SEGMENT_FAILED: u8 = 5;
    const SECOND_SEGMENT_FAILED: u8 = 6;
    let mut entry = vec![0; 16];
    entry[0] = test.code << 5;
    entry[2..4].copy_from_slice(&detail.hours.to_be_bytes());
    entry[4..12].copy_from_slice(&detail.bad_block.unwrap_or(u64::MAX).to_be_bytes());
    if !test.passed {
        let (result, sense) = match detail.bad_block {
            Some(_) => (SECOND_SEGMENT_FAILED, Sense::UNRECOVERED_READ_ERROR),
            None => (FIRST_SEGMENT_FAILED, Sense::SELF_TEST_FAILED),
        };
        entry[0] |= result;
        entry[12..15].copy_from_slice(&[sense.key(), sense.asc(), sense.ascq()]);
    }
    entry
}
