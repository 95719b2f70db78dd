//! The report of a crash test for a CI server.

use anyhow::Result;
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::text;
use crate::crash::Report;

/// A test case for each state that was checked.
pub fn render(report: &Report) -> Result<String> {
    let mut suite = TestSuite::new("tcmu-mem crash");
    for state in &report.checked {
        let status = state.failure.map_or_else(TestCaseStatus::success, |index| {
            let (failure, mut status) = (
                &report.failures[index],
                TestCaseStatus::non_success(NonSuccessKind::Failure),
            );
            let lines = text::failure_lines(report, failure, report.causes.get(index));
            status
                .set_message(text::headline(failure))
                .set_description(lines.join("\n"));
            status
        });
        let mut case = TestCase::new(format!("state {}", state.number), status);
        case.set_classname("crash");
        suite.add_test_case(case);
    }
    let mut junit = quick_junit::Report::new("tcmu-mem");
    Ok(junit.add_test_suite(suite).to_string()?)
}
