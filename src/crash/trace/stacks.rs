//! The functions and lines from which a call was made.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::ops::Range;
use std::rc::Rc;

use framehop::{ExplicitModuleSectionInfo, Module, Unwinder};
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, ReadCache, SymbolKind};

use super::task::Task;
use crate::crash::calls::Frame;
use crate::crash::sys::{self, SyscallInfo};

#[cfg(target_arch = "aarch64")]
use framehop::aarch64::{
    CacheAarch64 as Cache, UnwindRegsAarch64 as Registers, UnwinderAarch64 as Native,
};
#[cfg(not(target_arch = "aarch64"))]
use framehop::x86_64::{
    CacheX86_64 as Cache, UnwindRegsX86_64 as Registers, UnwinderX86_64 as Native,
};

const MOST_FRAMES: usize = 20;
const SHOWN_FRAMES: usize = 4;
/// Its place among a thread's registers.
const FRAME_POINTER: usize = if cfg!(target_arch = "aarch64") { 29 } else { 4 };
/// The stack is read in pieces of so many bytes.
pub const PIECE: u64 = 1024;
/// Libraries and functions that only pass a call on.
const RUNTIME_FILES: [&str; 5] = ["libc.", "libc-", "ld-", "libpthread", "libstdc++"];
const RUNTIME_FUNCTIONS: [&str; 16] = [
    "_",
    "std::",
    "<std::",
    "<&std::",
    "core::",
    "<core::",
    "alloc::",
    "<alloc::",
    "syscall.",
    "os.",
    "io.",
    "bufio.",
    "fmt.",
    "runtime.",
    "runtime/",
    "internal/",
];

type Bytes = Rc<[u8]>;
/// A binary's number, and an address or a distance.
type Place = (usize, u64);

/// A program or a library.
struct Binary {
    path: String,
    sections: ExplicitModuleSectionInfo<Bytes>,
    /// Each segment's bytes in the file, and its address.
    segments: Vec<(Range<u64>, u64)>,
}

#[derive(Default)]
struct AddressSpace {
    unwinder: Native<Bytes>,
    /// Each run of code, its binary, and by how much that was moved.
    code: Vec<(Range<u64>, Option<Place>)>,
    /// By the instruction and the stack pointer of a call.
    walks: BTreeMap<(u64, u64), Walk>,
}

/// A stack that has been unwound. With the same words in the same places it is the same stack.
struct Walk {
    number: usize,
    /// Each word that the unwinder has read, by its address.
    words: Vec<(u64, u64)>,
    /// Only if it points among those words, where it may have led the unwinder to them.
    frame_pointer: Option<u64>,
}

#[derive(Default)]
pub struct Stacks {
    binaries: Vec<Binary>,
    by_path: HashMap<String, Option<usize>>,
    spaces: BTreeMap<i32, AddressSpace>,
    cache: Cache,
    /// The number of each stack of binaries and addresses in them.
    numbers: HashMap<Vec<Place>, usize>,
}

impl Binary {
    fn load(path: &str) -> Option<Binary> {
        let cache = ReadCache::new(File::open(path).ok()?);
        let file = object::File::parse(&cache).ok()?;
        let place = |name| {
            let section = file.section_by_name(name)?;
            Some(section.address()..section.address() + section.size())
        };
        let bytes = |name| {
            Some(Bytes::from(
                &*file.section_by_name(name)?.uncompressed_data().ok()?,
            ))
        };
        let segments = file.segments().map(|segment| {
            let (offset, len) = segment.file_range();
            (offset..offset + len, segment.address())
        });
        let eh_frame = bytes(".eh_frame");
        Some(Binary {
            path: path.to_owned(),
            segments: segments.collect(),
            sections: ExplicitModuleSectionInfo {
                text_svma: place(".text"),
                got_svma: place(".got"),
                eh_frame_svma: place(".eh_frame"),
                eh_frame_hdr_svma: place(".eh_frame_hdr"),
                eh_frame_hdr: bytes(".eh_frame_hdr"),
                debug_frame: eh_frame.is_none().then(|| bytes(".debug_frame")).flatten(),
                eh_frame,
                ..Default::default()
            },
        })
    }

    /// The frames at each address, the inlined ones first.
    fn symbolize(&self, addresses: &mut HashMap<u64, Vec<Frame>>) -> Option<()> {
        let cache = ReadCache::new(File::open(&self.path).ok()?);
        let file = object::File::parse(&cache).ok()?;
        let has_lines = file.section_by_name(".debug_line").is_some();
        let lines = has_lines
            .then(|| addr2line::Loader::new(&self.path).ok())
            .flatten();
        let symbols = file.symbols().chain(file.dynamic_symbols());
        let mut symbols: Vec<_> = symbols
            .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.size() > 0)
            .collect();
        symbols.sort_by_key(ObjectSymbol::address);
        for (&address, frames) in addresses {
            let mut found = lines
                .as_ref()
                .and_then(|lines| lines.find_frames(address).ok());
            while let Some(frame) = found.as_mut().and_then(|found| found.next().ok()?) {
                let function = frame
                    .function
                    .as_ref()
                    .and_then(|name| name.demangle().ok());
                let place = frame.location.as_ref();
                frames.extend(function.map(|function| Frame {
                    function: function.into_owned(),
                    file: place.and_then(|place| place.file).map(str::to_owned),
                    line: place.and_then(|place| place.line),
                }));
            }
            // A stripped file lacks its private functions, so the nearest symbol may be another's.
            let before = &symbols[..symbols.partition_point(|symbol| symbol.address() <= address)];
            if let Some(symbol) = before.last().filter(|_| frames.is_empty())
                && address - symbol.address() < symbol.size()
                && let Ok(name) = symbol.name()
            {
                frames.push(Frame {
                    function: addr2line::demangle_auto(name.into(), None).into_owned(),
                    file: None,
                    line: None,
                });
            }
        }
        Some(())
    }
}

impl Stacks {
    /// After its exec or its end.
    pub fn forget(&mut self, pid: i32) {
        self.spaces.remove(&pid);
    }

    /// From a line of `/proc/PID/maps`.
    fn add_mapping(&mut self, space: &mut AddressSpace, line: &str) -> Option<()> {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let [range, rights, offset, _, _, path] = line.splitn(6, ' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (start, end) = range.split_once('-').filter(|_| rights.contains('x'))?;
        let (range, offset, path) = (hex(start)?..hex(end)?, hex(offset)?, path.trim_start());
        let index = *self.by_path.entry(path.to_owned()).or_insert_with(|| {
            self.binaries
                .push(path.starts_with('/').then(|| Binary::load(path))??);
            Some(self.binaries.len() - 1)
        });
        let placed = index.and_then(|index| {
            let (binary, last) = (&self.binaries[index], offset + range.end - range.start);
            let overlap =
                |bytes: &Range<u64>| bytes.end.min(last).saturating_sub(bytes.start.max(offset));
            let (bytes, address) = binary
                .segments
                .iter()
                .max_by_key(|(bytes, _)| overlap(bytes))?;
            let bias =
                (range.start.wrapping_sub(offset)).wrapping_sub(address.wrapping_sub(bytes.start));
            let module = Module::new(String::new(), range.clone(), bias, binary.sections.clone());
            space.unwinder.add_module(module);
            Some((index, bias))
        });
        space.code.push((range, placed));
        Some(())
    }

    /// The number of the stopped thread's stack, whose first piece is `top`.
    pub fn capture(&mut self, task: &Task, info: &SyscallInfo, top: &[u8]) -> Option<usize> {
        let has_code = |space: &AddressSpace| {
            let mut all = space.code.iter();
            all.any(|(range, _)| range.contains(&info.instruction))
        };
        if !self.spaces.get(&task.pid).is_some_and(has_code) {
            let mut space = AddressSpace::default();
            let maps = std::fs::read(format!("/proc/{}/maps", task.id)).ok()?;
            for line in String::from_utf8_lossy(&maps).lines() {
                self.add_mapping(&mut space, line);
            }
            self.spaces.insert(task.pid, space);
        }
        let (mut start, mut piece) = (info.stack, Cow::Borrowed(top));
        let mut word_at = |address: u64| {
            if address < start || address - start >= piece.len().saturating_sub(7) as u64 {
                (start, piece) = (address, task.read_all(&[(address, PIECE)]).into());
            }
            piece[(address - start) as usize..]
                .first_chunk()
                .copied()
                .map(u64::from_ne_bytes)
        };
        let (space, place) = (
            self.spaces.get_mut(&task.pid)?,
            (info.instruction, info.stack),
        );
        // On arm64 the first caller is in a register.
        let known = space
            .walks
            .get(&place)
            .filter(|_| cfg!(target_arch = "x86_64"));
        if let Some(walk) = known.filter(|walk| {
            walk.words
                .iter()
                .all(|&(address, word)| word_at(address) == Some(word))
                // After `alloca`, the words of an earlier call can lie untouched in a later one's frame.
                && walk.frame_pointer.is_none_or(|earlier| {
                    sys::registers(task.id).is_ok_and(|now| now[FRAME_POINTER] == earlier)
                })
        }) {
            return Some(walk.number);
        }
        let words = sys::registers(task.id).ok()?;
        let frame_pointer = words[FRAME_POINTER];
        let registers = match cfg!(target_arch = "aarch64") {
            true => Registers::new(words[30], info.stack, frame_pointer),
            false => Registers::new(info.instruction, info.stack, frame_pointer),
        };
        let mut words = Vec::new();
        let mut read = |address: u64| {
            word_at(address)
                .inspect(|&word| words.push((address, word)))
                .ok_or(())
        };
        let unwinder = &space.unwinder;
        let mut frames =
            unwinder.iter_frames(info.instruction, registers, &mut self.cache, &mut read);
        let stack: Vec<_> = std::iter::from_fn(|| frames.next().ok()?)
            .take(MOST_FRAMES)
            .map_while(|frame| {
                let address = frame.address_for_lookup();
                let (_, placed) = space
                    .code
                    .iter()
                    .find(|(range, _)| range.contains(&address))?;
                placed.map(|(binary, bias)| (binary, address.wrapping_sub(bias)))
            })
            .collect();
        let next = self.numbers.len();
        let number = *self.numbers.entry(stack).or_insert(next);
        let highest = words.iter().map(|&(address, _)| address).max().unwrap_or(0);
        let frame_pointer =
            Some(frame_pointer).filter(|pointer| (info.stack..=highest).contains(pointer));
        space.walks.insert(
            place,
            Walk {
                number,
                words,
                frame_pointer,
            },
        );
        Some(number)
    }

    /// The program's own innermost functions, for each stack by its number.
    pub fn symbolize(&self) -> Vec<Vec<Frame>> {
        let mut found = vec![HashMap::new(); self.binaries.len()];
        for &(binary, address) in self.numbers.keys().flatten() {
            found[binary].insert(address, Vec::new());
        }
        for (binary, addresses) in self.binaries.iter().zip(&mut found) {
            let name = binary.path.rsplit('/').next().unwrap_or_default();
            if !addresses.is_empty() && !RUNTIME_FILES.iter().any(|start| name.starts_with(start)) {
                binary.symbolize(addresses);
            }
        }
        let mut stacks = vec![Vec::new(); self.numbers.len()];
        for (stack, &number) in &self.numbers {
            let is_own = |frame: &&Frame| {
                !RUNTIME_FUNCTIONS
                    .iter()
                    .any(|start| frame.function.starts_with(start))
            };
            let frames = stack
                .iter()
                .flat_map(|(binary, address)| &found[*binary][address]);
            let frames: Vec<_> = frames.filter(is_own).collect();
            // A static program's C library has no lines, where the program has.
            let first = frames.iter().position(|frame| frame.line.is_some());
            let is_static = stack.iter().all(|frame| frame.0 == stack[0].0);
            let own = frames[first.filter(|_| is_static).unwrap_or(0)..].iter();
            stacks[number] = own.take(SHOWN_FRAMES).map(|&frame| frame.clone()).collect();
        }
        stacks
    }
}
