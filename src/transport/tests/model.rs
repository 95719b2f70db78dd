//! A disk with rules as `docs/faults.md` describes it, block by block and with no care for speed.

use std::collections::BTreeSet;
use std::ops::Range;

use super::clients::Answer;
use crate::api::{Effect, On, Rule, RuleArgs};
use crate::engine::testing::draw;
use crate::engine::{Operation, Request};

pub const BLOCK: u64 = 512;
pub const BLOCKS: u64 = 64;

/// Each with the step that has sent its request.
type Answers = Vec<(usize, Answer)>;

struct Counted {
    rule: RuleArgs,
    blocks: BTreeSet<u64>,
    seen: u64,
    hits: u64,
}

pub struct Model {
    pub bytes: Vec<u8>,
    durable: Vec<u8>,
    rules: Vec<Counted>,
    held: Vec<(usize, Request, Vec<u8>)>,
}

impl Default for Model {
    fn default() -> Model {
        let zeros = vec![0; (BLOCKS * BLOCK) as usize];
        Model {
            bytes: zeros.clone(),
            durable: zeros,
            rules: Vec::new(),
            held: Vec::new(),
        }
    }
}

impl Counted {
    /// The first run of the request's blocks that it covers, if it matches the request.
    fn matches(&self, request: &Request) -> Option<Range<u64>> {
        let class = match request.operation {
            Operation::Read => On::Read,
            Operation::Flush => On::Flush,
            _ => On::Write,
        };
        let passes = match self.rule.kind {
            Effect::LostWrite if class == On::Read => true,
            Effect::BadSector | Effect::Corrupt | Effect::LostWrite => {
                matches!(request.operation, Operation::Discard | Operation::Flush)
            }
            _ => false,
        };
        if passes || ![class, On::Any].contains(&self.rule.on.unwrap()) {
            return None;
        }
        let blocks = request.range.start / BLOCK..request.range.end / BLOCK;
        if self.rule.lba.is_none() {
            return Some(blocks);
        }
        let first = blocks.clone().find(|block| self.blocks.contains(block))?;
        Some(
            first
                ..(first..blocks.end)
                    .find(|block| !self.blocks.contains(block))
                    .unwrap_or(blocks.end),
        )
    }

    fn gravity(&self) -> u8 {
        match (self.rule.kind, self.rule.sense) {
            (Effect::Error, Some([1, ..])) => 3,
            (Effect::Corrupt | Effect::LostWrite, _) => 2,
            (Effect::Hang, _) => 1,
            _ => 0,
        }
    }
}

impl Model {
    pub fn counts(&self) -> Vec<(u64, u64, Option<u64>)> {
        let bad = |counted: &Counted| {
            (counted.rule.kind == Effect::BadSector).then_some(counted.blocks.len() as u64)
        };
        self.rules
            .iter()
            .map(|counted| (counted.seen, counted.hits, bad(counted)))
            .collect()
    }

    pub fn add(&mut self, rule: Rule) -> Answers {
        let rule = RuleArgs {
            on: Some(rule.strikes()),
            ..rule.into()
        };
        let blocks = rule
            .lba
            .iter()
            .flat_map(|blocks| blocks.first..=blocks.last)
            .collect();
        self.rules.push(Counted {
            rule,
            blocks,
            seen: 0,
            hits: 0,
        });
        Vec::new()
    }

    pub fn clear(&mut self) -> Answers {
        self.rules.clear();
        let held = std::mem::take(&mut self.held).into_iter();
        held.map(|(step, request, data)| (step, Answer::Done(self.run(&request, &data))))
            .collect()
    }

    pub fn roll_back(&mut self) -> Answers {
        self.durable.fill(0);
        self.cut_power()
    }

    pub fn cut_power(&mut self) -> Answers {
        self.bytes = self.durable.clone();
        self.held
            .drain(..)
            .map(|(step, ..)| (step, Answer::Failed))
            .collect()
    }

    /// Returns what a read gets.
    fn run(&mut self, request: &Request, data: &[u8]) -> Vec<u8> {
        let bytes = request.range.start as usize..request.range.end as usize;
        match request.operation {
            Operation::Read => return self.bytes[bytes].to_vec(),
            Operation::Flush => self.durable = self.bytes.clone(),
            Operation::Write => self.bytes[bytes.clone()].copy_from_slice(&data[..bytes.len()]),
            _ => self.bytes[bytes.clone()].fill(0),
        }
        if request.fua {
            self.durable[bytes.clone()].copy_from_slice(&self.bytes[bytes]);
        }
        for counted in self
            .rules
            .iter_mut()
            .filter(|counted| counted.rule.kind == Effect::BadSector)
        {
            counted
                .blocks
                .retain(|block| !request.range.contains(&(block * BLOCK)));
        }
        Vec::new()
    }

    /// The rule that strikes, with the blocks that it covers and the number of requests that it had seen.
    fn strike(&mut self, request: &Request) -> Option<(RuleArgs, Range<u64>, u64)> {
        let mut willing = Vec::new();
        for counted in &mut self.rules {
            let Some(blocks) = counted.matches(request) else {
                continue;
            };
            let (rule, position) = (&counted.rule, counted.seen);
            counted.seen += 1;
            let by_chance = rule.chance.is_none() || draw(rule.seed, position) < 1 << 63;
            if position >= rule.after && by_chance && rule.count != Some(counted.hits) {
                willing.push((counted, blocks, position));
            }
        }
        willing.sort_by_key(|(counted, ..)| counted.gravity());
        if willing.first()?.0.rule.kind == Effect::BadSector {
            willing.retain(|(counted, ..)| counted.rule.kind == Effect::BadSector);
            willing.sort_by_key(|(_, blocks, _)| blocks.start);
        }
        let (counted, blocks, position) = willing.remove(0);
        counted.hits += 1;
        Some((counted.rule.clone(), blocks, position))
    }

    pub fn submit(&mut self, step: usize, request: &Request, mut data: Vec<u8>) -> Answers {
        if request.range.end > BLOCKS * BLOCK {
            return vec![(step, Answer::Failed)];
        }
        let Some((rule, blocks, position)) = self.strike(request) else {
            return vec![(step, Answer::Done(self.run(request, &data)))];
        };
        let answer = match (rule.kind, rule.sense) {
            (Effect::Hang, _) => {
                self.held.push((step, request.clone(), data));
                return Vec::new();
            }
            (Effect::BadSector, _) => {
                let before = Request {
                    range: request.range.start..blocks.start * BLOCK,
                    ..request.clone()
                };
                Answer::BadBlock(blocks.start, self.run(&before, &data))
            }
            (Effect::Error, Some([1, ..])) => Answer::Recovered(self.run(request, &data)),
            (Effect::LostWrite, _) => Answer::Done(Vec::new()),
            (Effect::Corrupt, _) => {
                let bit = draw(!rule.seed, position) % ((blocks.end - blocks.start) * BLOCK * 8);
                let flip = |data: &mut [u8]| {
                    data[(blocks.start * BLOCK + bit / 8 - request.range.start) as usize] ^=
                        1 << (bit % 8)
                };
                if request.operation == Operation::Read {
                    data = self.run(request, &[]);
                    flip(&mut data);
                    Answer::Done(data)
                } else {
                    data.resize(request.len() as usize, 0);
                    flip(&mut data);
                    Answer::Done(self.run(
                        &Request {
                            operation: Operation::Write,
                            ..request.clone()
                        },
                        &data,
                    ))
                }
            }
            _ => Answer::Failed,
        };
        vec![(step, answer)]
    }
}
