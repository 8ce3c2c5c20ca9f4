//! Finds a module's file and its debug files. Nothing is believed for its name alone: each must have the
//! build id, fingerprint or checksum that is sought.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use heapd_protos::symbols::Module;
use nix::fcntl::{self, OFlag, OpenHow, ResolveFlag};
use nix::sys::stat::Mode;
use object::Object;

use super::elf::Elf;

const HANDLE_ONLY: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

pub struct Search {
    pid: u32,
    /// The process's own root directory, which may be a container's.
    root: Option<OwnedFd>,
    debug_dirs: Vec<PathBuf>,
}

impl Search {
    pub fn new(pid: u32, debug_dirs: Vec<PathBuf>) -> Self {
        Self { pid, root: handle(Path::new(&format!("/proc/{pid}/root"))).ok(), debug_dirs }
    }

    /// The error says why there is none.
    pub fn module(&self, module: &Module) -> Result<Elf, String> {
        // This one leads to the program even after it is deleted.
        let running = module.is_program.then(|| PathBuf::from(format!("/proc/{}/exe", self.pid)));
        let running = running.into_iter().map(|path| Elf::open(handle(&path)?));
        let mut reason = String::new();
        for candidate in running.chain(self.open(as_path(&module.path).into())) {
            match candidate {
                Ok(elf) if elf.is(module) => return Ok(elf),
                Ok(_) => {
                    reason = "the file is not the one that was loaded; keep its debug file by build id".into()
                }
                Err(error) => reason = format!("cannot open it: {error}"),
            }
        }
        self.by_build_id(&module.build_id).ok_or(reason)
    }

    /// The separate file with `elf`'s DWARF.
    pub fn debug_file(&self, elf: &Elf, module: &Module) -> Option<Elf> {
        self.by_build_id(&module.build_id).or_else(|| {
            let (name, checksum) = elf.parse()?.gnu_debuglink().ok()??;
            let directories = [as_path(&module.path).parent()?.into(), elf.path().parent()?.into()];
            let places = directories.into_iter().flat_map(|directory: PathBuf| {
                let relative = directory.strip_prefix("/").unwrap_or(&directory).to_owned();
                let mirrors = self.debug_dirs.iter().flat_map(move |dir| [dir.join(&relative), dir.clone()]);
                [directory.join(".debug"), directory].into_iter().chain(mirrors)
            });
            self.first(places.map(|place| place.join(as_path(name))), |file| {
                crc32fast::hash(file.bytes()) == checksum
            })
        })
    }

    /// The file that `dwz` has moved the shared part of `elf`'s DWARF to.
    pub fn supplement(&self, elf: &Elf) -> Option<Elf> {
        let (name, build_id) = elf.parse()?.gnu_debugaltlink().ok()??;
        let beside = elf.path().parent()?.join(as_path(name));
        self.first([beside].into_iter(), |file| file.has_build_id(build_id))
            .or_else(|| self.by_build_id(build_id))
    }

    fn by_build_id(&self, build_id: &[u8]) -> Option<Elf> {
        let (first, rest) = build_id.split_first()?;
        let name = format!(".build-id/{first:02x}/{}.debug", hex::encode(rest));
        self.first(self.debug_dirs.iter().map(|dir| dir.join(&name)), |file| file.has_build_id(build_id))
    }

    fn first(&self, paths: impl Iterator<Item = PathBuf>, is_right: impl Fn(&Elf) -> bool) -> Option<Elf> {
        paths.flat_map(|path| self.open(path)).flatten().find(is_right)
    }

    /// What `path` means to the process, and then what it means to us.
    fn open(&self, path: PathBuf) -> impl Iterator<Item = io::Result<Elf>> {
        let roots = self.root.iter().map(Some).chain([None]);
        roots.map(move |root| match root {
            Some(root) => {
                let how = OpenHow::new().flags(HANDLE_ONLY).resolve(ResolveFlag::RESOLVE_IN_ROOT);
                Elf::open(fcntl::openat2(root, &path, how)?)
            }
            None => Elf::open(handle(&path)?),
        })
    }
}

fn handle(path: &Path) -> io::Result<OwnedFd> {
    Ok(fcntl::open(path, HANDLE_ONLY, Mode::empty())?)
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}
