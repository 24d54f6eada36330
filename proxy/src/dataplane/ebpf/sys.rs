//! The `bpf` commands that aya does not offer, or offers only for objects that it owns.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bytemuck::Pod;

#[derive(Clone, Copy)]
enum Command {
    MapCreate = 0,
    MapLookup = 1,
    MapUpdate = 2,
    MapDelete = 3,
    Pin = 6,
    OpenPin = 7,
    Attach = 8,
    Detach = 9,
    ProgramById = 13,
    Describe = 15,
    Query = 16,
    MapLookupBatch = 24,
    MapUpdateBatch = 26,
    LinkCreate = 28,
    LinkUpdate = 29,
    LinkDetach = 34,
}

/// The kernel's `bpf_attach_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Hook {
    Connect4 = 10,
    Connect6 = 11,
    PeerName4 = 29,
    PeerName6 = 30,
    Ingress = 46,
    Egress = 47,
}

/// Where a program goes among those of a link.
pub(super) enum Place<'a> {
    First,
    Last,
    InsteadOf(BorrowedFd<'a>),
}

/// The kernel's `bpf_attr`, filled field by field in the order of its declaration.
#[repr(C, align(8))]
struct Arguments {
    words: [u32; 32],
    filled: usize,
}

impl Arguments {
    fn new() -> Arguments {
        Arguments { words: [0; 32], filled: 0 }
    }

    fn word(mut self, word: u32) -> Arguments {
        self.words[self.filled] = word;
        self.filled += 1;
        self
    }

    fn fd(self, fd: BorrowedFd<'_>) -> Arguments {
        self.word(fd.as_raw_fd() as u32)
    }

    fn pointer<T>(mut self, pointer: *const T) -> Arguments {
        self.filled = self.filled.next_multiple_of(2);
        let [first, second] = bytemuck::cast(pointer.expose_provenance() as u64);
        self.word(first).word(second)
    }

    /// # Safety
    /// Each pointer must be good for what `command` reads or writes through it.
    unsafe fn run(&mut self, command: Command) -> io::Result<i32> {
        let (words, size) = (self.words.as_mut_ptr(), size_of_val(&self.words));
        // SAFETY: `words` is as long as stated, and the caller answers for the pointers in it.
        match unsafe { libc::syscall(libc::SYS_bpf, command as u32, words, size) } {
            -1 => Err(io::Error::last_os_error()),
            result => Ok(result as i32),
        }
    }

    /// # Safety
    /// As for `run`, and `command` must return a new descriptor.
    unsafe fn open(&mut self, command: Command) -> io::Result<OwnedFd> {
        // SAFETY: the caller's promise.
        unsafe { self.run(command).map(|fd| OwnedFd::from_raw_fd(fd)) }
    }
}

/// A map whose keys and values are known to have the sizes of `K` and `V`.
#[derive(Debug)]
pub(super) struct Table<K, V> {
    fd: OwnedFd,
    capacity: u32,
    types: std::marker::PhantomData<fn(K) -> V>,
}

impl<K: Pod, V: Pod> Table<K, V> {
    const BATCH: usize = 1024;

    /// A hash table that takes memory as it fills.
    pub(super) fn create(name: &str, capacity: u32) -> io::Result<Self> {
        const HASH: u32 = 1;
        const NO_PREALLOC: u32 = 1;
        let mut padded = [0; 16];
        padded.iter_mut().zip(name.bytes().take(15)).for_each(|(to, byte)| *to = byte);
        let (key, value) = (size_of::<K>() as u32, size_of::<V>() as u32);
        let shape = [HASH, key, value, capacity, NO_PREALLOC, 0, 0];
        let words = shape.into_iter().chain(bytemuck::cast::<_, [u32; 4]>(padded));
        // SAFETY: no pointers, and a new descriptor.
        let fd = unsafe { words.fold(Arguments::new(), Arguments::word).open(Command::MapCreate) };
        Self::adopt(fd?)
    }

    pub(super) fn adopt(fd: OwnedFd) -> io::Result<Self> {
        // Their values come once for each CPU, and so are longer than the map says.
        const PER_CPU: [u32; 3] = [5, 6, 10];
        let [kind, _id, key, value, capacity] = describe(std::os::fd::AsFd::as_fd(&fd))?;
        let sizes = [key as usize, value as usize];
        if sizes != [size_of::<K>(), size_of::<V>()] || PER_CPU.contains(&kind) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the map has another layout"));
        }
        Ok(Table { fd, capacity, types: std::marker::PhantomData })
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        std::os::fd::AsFd::as_fd(&self.fd)
    }

    pub(super) fn capacity(&self) -> u32 {
        self.capacity
    }

    fn entry(&self, key: &K) -> Arguments {
        Arguments::new().fd(self.fd()).pointer(key)
    }

    pub(super) fn get(&self, key: &K) -> io::Result<Option<V>> {
        let mut value = V::zeroed();
        // SAFETY: the key and the value have the map's sizes, and any bytes make a value.
        let found = unsafe { self.entry(key).pointer(&raw mut value).run(Command::MapLookup) };
        Ok(present(found)?.then_some(value))
    }

    pub(super) fn set(&self, key: &K, value: &V) -> io::Result<()> {
        // SAFETY: the key and the value have the map's sizes.
        unsafe { self.entry(key).pointer(value).run(Command::MapUpdate) }.map(drop)
    }

    pub(super) fn remove(&self, key: &K) -> io::Result<()> {
        // SAFETY: the key has the map's size.
        present(unsafe { self.entry(key).run(Command::MapDelete) }).map(drop)
    }

    /// Writes the entries in their order, many to a system call.
    pub(super) fn extend(&self, entries: impl Iterator<Item = (K, V)>) -> io::Result<()> {
        for batch in &itertools::Itertools::chunks(entries, Self::BATCH) {
            let (keys, values): (Vec<K>, Vec<V>) = batch.unzip();
            let cursors = Arguments::new().word(0).word(0).word(0).word(0);
            let lists = cursors.pointer(keys.as_ptr()).pointer(values.as_ptr());
            // SAFETY: both lists hold as many items of the map's sizes as stated.
            unsafe { lists.word(keys.len() as u32).fd(self.fd()).run(Command::MapUpdateBatch) }?;
        }
        Ok(())
    }

    /// Visits the entries of a hash table in bounded memory. `visit` may change the table.
    pub(super) fn for_each(&self, mut visit: impl FnMut(&K, &V)) -> io::Result<()> {
        const COUNT: usize = 8;
        let (mut keys, mut values) =
            (vec![K::zeroed(); Self::BATCH], vec![V::zeroed(); Self::BATCH]);
        // A hash table's cursor is a bucket number; other maps use a key.
        let mut cursor = vec![0_u8; size_of::<K>().max(size_of::<u32>())];
        loop {
            let cursor = cursor.as_mut_ptr();
            let lists = Arguments::new().pointer(cursor).pointer(cursor);
            let lists = lists.pointer(keys.as_mut_ptr()).pointer(values.as_mut_ptr());
            let mut arguments = lists.word(Self::BATCH as u32).fd(self.fd());
            // SAFETY: both lists have room for as many items of the map's sizes as stated.
            let more = present(unsafe { arguments.run(Command::MapLookupBatch) })?;
            let read = keys.iter().zip(&values).take(arguments.words[COUNT] as usize);
            read.for_each(|(key, value)| visit(key, value));
            if !more {
                return Ok(());
            }
        }
    }
}

fn present(result: io::Result<i32>) -> io::Result<bool> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        result => result.map(|_| true),
    }
}

/// The first words of the kernel's description of a map or a program.
fn describe<const WORDS: usize>(object: BorrowedFd<'_>) -> io::Result<[u32; WORDS]> {
    let mut words = [0; WORDS];
    let size = size_of_val(&words) as u32;
    // SAFETY: the buffer is as long as stated, and any pointers in the description are null.
    unsafe {
        Arguments::new().fd(object).word(size).pointer(&raw mut words).run(Command::Describe)
    }?;
    Ok(words)
}

/// The id of a map or a program.
pub(super) fn id(object: BorrowedFd<'_>) -> io::Result<u32> {
    describe(object).map(|[_kind, id]| id)
}

pub(super) fn program(id: u32) -> io::Result<OwnedFd> {
    // SAFETY: no pointers, and a new descriptor.
    unsafe { Arguments::new().word(id).open(Command::ProgramById) }
}

pub(super) fn pin(object: BorrowedFd<'_>, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path ends in a zero.
    unsafe { Arguments::new().pointer(path.as_ptr()).fd(object).run(Command::Pin) }.map(drop)
}

pub(super) fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path ends in a zero, and the descriptor is new.
    unsafe { Arguments::new().pointer(path.as_ptr()).open(Command::OpenPin) }
}

/// The ids of the programs on `target`, a link's index or a cgroup's descriptor, in order.
pub(super) fn attached(target: u32, hook: Hook) -> io::Result<Vec<u32>> {
    const COUNT: usize = 6;
    // No hook takes more.
    let mut ids = [0_u32; 64];
    let header = Arguments::new().word(target).word(hook as u32).word(0).word(0);
    let mut arguments = header.pointer(&raw mut ids).word(ids.len() as u32);
    // SAFETY: the list has room for as many ids as stated.
    unsafe { arguments.run(Command::Query) }?;
    Ok(ids.into_iter().take(arguments.words[COUNT] as usize).collect())
}

/// Attaches through tcx. The program stays until it is detached or the link goes.
pub(super) fn attach(
    link: u32,
    hook: Hook,
    program: BorrowedFd<'_>,
    place: Place,
) -> io::Result<()> {
    const REPLACE: u32 = 1 << 2;
    const BEFORE: u32 = 1 << 3;
    const AFTER: u32 = 1 << 4;
    let arguments = Arguments::new().word(link).fd(program).word(hook as u32);
    let mut arguments = match place {
        Place::First => arguments.word(BEFORE),
        Place::Last => arguments.word(AFTER),
        Place::InsteadOf(old) => arguments.word(REPLACE).fd(old),
    };
    // SAFETY: no pointers.
    unsafe { arguments.run(Command::Attach) }.map(drop)
}

pub(super) fn detach(link: u32, hook: Hook, program: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: no pointers.
    unsafe { Arguments::new().word(link).fd(program).word(hook as u32).run(Command::Detach) }
        .map(drop)
}

pub(super) fn create_link(
    cgroup: BorrowedFd<'_>,
    hook: Hook,
    program: BorrowedFd<'_>,
) -> io::Result<OwnedFd> {
    // SAFETY: no pointers, and a new descriptor.
    unsafe { Arguments::new().fd(program).fd(cgroup).word(hook as u32).open(Command::LinkCreate) }
}

/// Swaps a link's program, with no moment in which neither runs.
pub(super) fn update_link(link: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: no pointers.
    unsafe { Arguments::new().fd(link).fd(program).run(Command::LinkUpdate) }.map(drop)
}

pub(super) fn detach_link(link: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: no pointers.
    unsafe { Arguments::new().fd(link).run(Command::LinkDetach) }.map(drop)
}

/// The number by which the programs know this thread's network namespace.
pub(super) fn network_cookie() -> io::Result<u64> {
    const SO_NETNS_COOKIE: i32 = 71;
    let socket = std::os::unix::net::UnixDatagram::unbound()?;
    let (mut cookie, mut size) = (0_u64, size_of::<u64>() as libc::socklen_t);
    let (fd, value) = (socket.as_raw_fd(), (&raw mut cookie).cast());
    // SAFETY: the buffer is as long as stated.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, SO_NETNS_COOKIE, value, &mut size) } {
        0 => Ok(cookie),
        _ => Err(io::Error::last_os_error()),
    }
}

pub(super) fn program_name(program: BorrowedFd<'_>) -> io::Result<String> {
    let description: [u32; 20] = describe(program)?;
    Ok(text(bytemuck::cast_slice(&description[16..])))
}

/// A name that the kernel ends or pads with zeros.
pub(super) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned()
}
