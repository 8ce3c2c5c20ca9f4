//! Reads a trace back: the last dump of each recording.

use std::collections::BTreeMap;

use foldhash::HashMap;
use heapd_protos::perfetto::{self as proto, TracePacket};
use prost::Message;

use super::{CLOCK_BOOTTIME, CLOCK_MONOTONIC_COARSE, CLOCK_REALTIME, LEAF, NO_MODULE, Symbols};
use crate::health::Health;
use crate::model::address_label;
use crate::{Clock, Frame, Line, Module, Process, Sample, Totals};

/// Field 1, length-delimited.
const PACKET_TAG: u8 = 0x0a;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    #[error("it is empty; record it again")]
    Empty,
    #[error("it is not a Perfetto trace; give a .pftrace file from `heapctl run` or `heapctl dump`")]
    Foreign,
    #[error("it is cut off or damaged at byte {0}; copy or record it again")]
    Damaged(usize),
    #[error("it names a {0} that it does not hold; record it again")]
    Dangling(&'static str),
    #[error("it holds no heap profile; give a .pftrace file from `heapctl run` or `heapctl dump`")]
    NoProfile,
}

pub fn read(trace: &[u8]) -> Result<Vec<Process>, ReadError> {
    let mut reader = Reader::default();
    let mut rest = trace;
    while let Some((&tag, mut packet)) = rest.split_first() {
        let offset = trace.len() - rest.len();
        let error = if offset == 0 { ReadError::Foreign } else { ReadError::Damaged(offset) };
        reader.take(
            TracePacket::decode_length_delimited(&mut packet)
                .ok()
                .filter(|_| tag == PACKET_TAG)
                .ok_or(error)?,
        )?;
        rest = packet;
    }
    if reader.sequences.values().any(|sequence| sequence.continued) {
        return Err(ReadError::Damaged(trace.len()));
    }
    match reader.finish() {
        _ if trace.is_empty() => Err(ReadError::Empty),
        processes if processes.is_empty() => Err(ReadError::NoProfile),
        processes => Ok(processes),
    }
}

#[derive(Default)]
struct Reader {
    clock: Clock,
    sequences: BTreeMap<u32, Sequence>,
    symbols: Symbols,
}

impl Reader {
    fn take(&mut self, packet: TracePacket) -> Result<(), ReadError> {
        let sequence = self.sequences.entry(packet.trusted_packet_sequence_id()).or_default();
        for clock in packet.clock_snapshot.into_iter().flat_map(|snapshot| snapshot.clocks) {
            match clock.clock_id() {
                CLOCK_BOOTTIME => self.clock.boot_ns = clock.timestamp(),
                CLOCK_MONOTONIC_COARSE => self.clock.monotonic_ns = clock.timestamp(),
                CLOCK_REALTIME => self.clock.unix_ns = clock.timestamp(),
                _ => {}
            }
        }
        for entry in packet.process_tree.into_iter().flat_map(|tree| tree.processes) {
            let process = &mut sequence.process;
            (process.ppid, process.uid) = (entry.ppid() as u32, entry.uid() as u32);
            process.cmdline = entry.cmdline.iter().map(|text| String::from_utf8_lossy(text).into()).collect();
        }
        if let Some(data) = packet.interned_data {
            sequence.intern(data)?;
        }
        if let Some(profile) = packet.profile_packet {
            sequence.continued = profile.continued();
            profile.process_dumps.into_iter().try_for_each(|dump| sequence.add_dump(dump))?;
        }
        if let Some(symbols) = packet.module_symbols {
            let line = |line: &proto::module_symbols::Line| Line {
                function: line.function_name().into(),
                file: line.source_file_name().into(),
                number: line.line_number(),
            };
            let frames = self.symbols.entry((symbols.path().into(), symbols.build_id().into())).or_default();
            for address in &symbols.address_symbols {
                frames.insert(address.address(), address.lines.iter().map(line).collect());
            }
        }
        Ok(())
    }

    fn finish(self) -> Vec<Process> {
        let Self { clock, sequences, symbols } = self;
        let recordings = sequences.into_iter().filter(|(_, sequence)| sequence.start_ns.is_some());
        let finish = |(id, sequence): (u32, Sequence)| {
            let mut process = Process { recording: id.into(), ..sequence.process };
            let since_snapshot_ns = process.time.monotonic_ns.wrapping_sub(clock.monotonic_ns);
            process.time.boot_ns = clock.boot_ns.wrapping_add(since_snapshot_ns);
            process.time.unix_ns = clock.unix_ns.wrapping_add(since_snapshot_ns);
            process.samples.retain(|sample| sample.totals != Totals::default());
            let tables: Vec<_> = (process.modules.iter())
                .map(|module| symbols.get(&(module.path.clone(), module.build_id.clone())))
                .collect();
            for frame in &mut process.frames {
                if let Some(lines) = frame.module.and_then(|at| tables[at as usize]?.get(&frame.address)) {
                    frame.lines = lines.clone();
                }
            }
            process
        };
        recordings.map(finish).collect()
    }
}

/// The maps lead from the trace's ids to indices in `process`.
#[derive(Default)]
struct Sequence {
    process: Process,
    start_ns: Option<u64>,
    continued: bool,
    names: HashMap<u64, Vec<u8>>,
    build_ids: HashMap<u64, Vec<u8>>,
    paths: HashMap<u64, Vec<u8>>,
    modules: HashMap<u64, Option<u32>>,
    /// `None` for the leaf that the writer adds.
    frames: HashMap<u64, Option<u32>>,
    samples: HashMap<u64, usize>,
}

impl Sequence {
    fn intern(&mut self, data: proto::InternedData) -> Result<(), ReadError> {
        let entry = |string: proto::InternedString| (string.iid(), string.str.unwrap_or_default());
        self.names.extend(data.function_names.into_iter().map(entry));
        self.build_ids.extend(data.build_ids.into_iter().map(entry));
        self.paths.extend(data.mapping_paths.into_iter().map(entry));
        data.mappings.into_iter().try_for_each(|mapping| self.add_mapping(mapping))?;
        data.frames.into_iter().try_for_each(|frame| self.add_frame(frame))?;
        for stack in data.callstacks {
            let frames = stack.frame_ids.iter().rev().map(|id| find(&self.frames, *id, "frame").copied());
            let frames = frames.filter_map(Result::transpose).collect::<Result<_, _>>()?;
            self.samples.insert(stack.iid(), self.process.samples.len());
            self.process.samples.push(Sample { frames, totals: Totals::default() });
        }
        Ok(())
    }

    fn add_mapping(&mut self, mapping: proto::Mapping) -> Result<(), ReadError> {
        let mut path = String::new();
        for &id in &mapping.path_string_ids {
            path += "/";
            path += String::from_utf8_lossy(find(&self.paths, id, "path")?).trim_start_matches('/');
        }
        let index = (path != NO_MODULE).then_some(self.process.modules.len() as u32);
        self.modules.insert(mapping.iid(), index);
        let start_in_file =
            mapping.exact_offset().wrapping_sub(mapping.start_offset()).wrapping_add(mapping.load_bias());
        self.process.modules.extend(index.map(|_| Module {
            path,
            build_id: self.build_ids.get(&mapping.build_id()).cloned().unwrap_or_default(),
            start: mapping.start(),
            end: mapping.end(),
            file_offset: mapping.exact_offset(),
            bias: mapping.start().wrapping_sub(start_in_file),
            missing_symbols: mapping.missing_symbols,
        }));
        Ok(())
    }

    fn add_frame(&mut self, frame: proto::Frame) -> Result<(), ReadError> {
        let module = *find(&self.modules, frame.mapping_id(), "mapping")?;
        let name = String::from_utf8_lossy(find(&self.names, frame.function_name_id(), "name")?);
        let index = (module.is_some() || name != LEAF).then_some(self.process.frames.len() as u32);
        self.frames.insert(frame.iid(), index);
        let label = address_label(module.map(|at| &self.process.modules[at as usize]), frame.rel_pc());
        let lines = (name != label && !name.is_empty()).then(|| Line::named(&name)).into_iter().collect();
        self.process.frames.extend(index.map(|_| Frame { module, address: frame.rel_pc(), lines }));
        Ok(())
    }

    fn add_dump(&mut self, dump: proto::ProcessHeapSamples) -> Result<(), ReadError> {
        for sample in &dump.samples {
            let index = *find(&self.samples, sample.callstack_id(), "stack")?;
            self.process.samples[index].totals = Totals {
                allocated_bytes: sample.self_allocated(),
                freed_bytes: sample.self_freed(),
                allocated_blocks: sample.alloc_count(),
                freed_blocks: sample.free_count(),
                allocated_variance: sample.allocated_variance().into(),
                live_variance: sample.live_variance().into(),
            };
        }
        let process = &mut self.process;
        process.pid = dump.pid() as u32;
        process.time.monotonic_ns = dump.timestamp();
        process.duration_ns =
            dump.timestamp().saturating_sub(*self.start_ns.get_or_insert(dump.start_timestamp()));
        let interval_bytes = dump.sampling_interval_bytes();
        process.health = dump.health.unwrap_or(Health { interval_bytes, ..Health::default() });
        Ok(())
    }
}

fn find<'a, T>(table: &'a HashMap<u64, T>, id: u64, what: &'static str) -> Result<&'a T, ReadError> {
    table.get(&id).ok_or(ReadError::Dangling(what))
}
