//! The fault rules that a run's disks have while the program runs.

use anyhow::Result;

use super::disks::Disks;
use super::recording::Plan;
use super::spec::{Attached, CrashSpec, Fault};
use crate::api::{Request, Rule, RuleReport};

/// A disk that answers at once never sees two writes in flight. A filesystem's own are in order, so only a
/// raw disk is worth the long wait.
const RAW_DELAY: &str = "delay --on write --delay 20ms --count 100";
const DELAY: &str = "delay --on write --delay 1ms --count 1000";
/// Long enough for a commit to begin, also on a busy machine.
const SLOW_WRITE: &str = "delay --on write --delay 250ms --count 1";

pub struct Rules<'a> {
    spec: &'a CrashSpec,
    disks: &'a [Attached],
    /// Each rule's disk and id.
    added: Vec<(String, u64)>,
}

impl<'a> Rules<'a> {
    pub fn new(disks: &Disks<'a>) -> Self {
        Rules {
            spec: disks.spec,
            disks: disks.all,
            added: Vec::new(),
        }
    }

    /// The first rule that matches is the one that acts.
    fn add(&mut self, disks: &[Attached], texts: &[&str]) -> Result<()> {
        for Attached { name, .. } in disks {
            for text in texts {
                let id = self.spec.client.ask(&Request::FaultAdd {
                    name: name.clone(),
                    rule: Rule::parse(text)?,
                })?;
                self.added.push((name.clone(), id));
            }
        }
        Ok(())
    }

    /// `strike` is the disk of a failed write or flush, and how many pass there before it.
    pub fn begin(&mut self, plan: &Plan, strike: Option<(usize, u64)>) -> Result<()> {
        match (plan, strike) {
            (Plan::Fault(fault), Some((struck, after))) => {
                let on = Fault {
                    number: None,
                    ..*fault
                };
                let text = format!("error --on {on} --after {after} --count 1");
                self.add(&self.disks[struck..=struck], &[&text])
            }
            (Plan::Fault(_), None) => Ok(()),
            _ if self.spec.has_folder() => self.add(self.disks, &[DELAY]),
            _ => self.add(self.disks, &[RAW_DELAY, DELAY]),
        }
    }

    pub fn slow_the_next_write(&mut self) -> Result<()> {
        self.clear()?;
        self.add(self.disks, &[SLOW_WRITE, DELAY])
    }

    /// Returns whether any has struck.
    pub fn clear(&mut self) -> Result<bool> {
        let (client, mut has_struck) = (&self.spec.client, false);
        for (name, id) in self.added.drain(..) {
            let all: Vec<RuleReport> = client.ask(&Request::FaultList { name: name.clone() })?;
            // The program may have cleared it.
            if let Some(rule) = all.iter().find(|rule| rule.id == id) {
                has_struck |= rule.hits > 0;
                client.ask::<()>(&Request::FaultClear { name, id: Some(id) })?;
            }
        }
        Ok(has_struck)
    }
}
