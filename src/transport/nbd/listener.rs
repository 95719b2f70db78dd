//! A socket on which qemu, nbdcopy and their like reach a disk.

use std::net::TcpListener;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, lchown};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use nix::sys::stat::{Mode, fchmod};
use parking_lot::Mutex;

use super::client::Client;
use super::connection::Socket;
use crate::api::NbdAddress;
use crate::engine::{Disk, Endpoint};
use crate::host::FileId;
use crate::transport::path::Path;
use crate::transport::thread::spawn_queue;

/// Each may need 100 MiB of buffers for the largest requests.
const MAX_CLIENTS: usize = 32;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub const TRANSPORT: &str = "nbd";
/// Between `bind` and `listen` a socket looks dead, so no two of ours are made at once.
static BINDING: Mutex<()> = Mutex::new(());

/// The socket that a dead server has left there, if any. Any other file is an error.
fn dead_socket(path: &std::path::Path) -> io::Result<Option<FileId>> {
    let Some(found) = FileId::of(path) else {
        return Ok(None);
    };
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    let refuses = || {
        Socket::connect(path).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    };
    (is_socket && refuses())
        .then_some(Some(found))
        .ok_or(io::ErrorKind::AddrInUse.into())
}

/// The socket is its owner's alone from its first moment.
fn bind_unix(path: &std::path::Path) -> io::Result<OwnedFd> {
    let listener = socket::socket(
        AddressFamily::Unix,
        SockType::Stream,
        SockFlag::SOCK_CLOEXEC,
        None,
    )?;
    fchmod(&listener, Mode::S_IRUSR | Mode::S_IWUSR)?;
    socket::bind(listener.as_raw_fd(), &UnixAddr::new(path)?)?;
    socket::listen(&listener, Backlog::MAXCONN)?;
    Ok(listener)
}

enum Listening {
    Unix(UnixListener),
    Tcp(TcpListener),
}

impl Listening {
    fn accept(&self) -> io::Result<Socket> {
        match self {
            Listening::Unix(listener) => Ok(listener.accept()?.0),
            Listening::Tcp(listener) => {
                let (stream, _) = listener.accept()?;
                stream.set_nodelay(true)?;
                // A client whose machine has died must give up its place in the end.
                socket::setsockopt(&stream, socket::sockopt::KeepAlive, &true)?;
                Ok(OwnedFd::from(stream).into())
            }
        }
    }

    /// Ends `accept` with EINVAL.
    fn shut_down(&self) {
        let descriptor = match self {
            Listening::Unix(listener) => listener.as_raw_fd(),
            Listening::Tcp(listener) => listener.as_raw_fd(),
        };
        let _ = socket::shutdown(descriptor, socket::Shutdown::Both);
    }
}

type Clients = Mutex<Vec<Client>>;

pub struct Listener {
    /// With the port that was chosen in place of 0.
    address: NbdAddress,
    endpoint: Endpoint,
    disk: Arc<Disk>,
    listening: Arc<Listening>,
    clients: Arc<Clients>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

fn endpoint_at(address: &NbdAddress, file: Option<FileId>) -> Endpoint {
    let address = match address {
        NbdAddress::Unix(path) => path.display().to_string(),
        NbdAddress::Tcp(address) => address.to_string(),
    };
    Endpoint {
        transport: TRANSPORT.to_owned(),
        address,
        file,
    }
}

impl Listener {
    /// Starts one that the next daemon starts too.
    pub fn create(disk: &Arc<Disk>, address: &NbdAddress) -> Result<Listener> {
        Listener::start(disk, address, None)
    }

    /// Only if the socket's file is still the one that an earlier daemon made.
    pub fn reopen(disk: &Arc<Disk>, endpoint: &Endpoint) -> Result<Listener> {
        let path = &endpoint.address;
        ensure!(
            endpoint.file.is_none_or(|file| file.is_at(path)),
            "the socket {path:?} has been removed or replaced"
        );
        let address = path
            .parse()
            .map_or_else(|_| NbdAddress::Unix(path.into()), NbdAddress::Tcp);
        let owner = endpoint.file.and_then(|_| fs::symlink_metadata(path).ok());
        let listener = Listener::start(disk, &address, Some(endpoint))?;
        if let Some(Err(error)) = owner.map(|file| listener.give_to(file.uid())) {
            log::warn!("{error:#}");
        }
        Ok(listener)
    }

    /// Its endpoint takes the place of `earlier`.
    fn start(
        disk: &Arc<Disk>,
        address: &NbdAddress,
        earlier: Option<&Endpoint>,
    ) -> Result<Listener> {
        let _alone = BINDING.lock();
        let cannot = |error: io::Error| {
            anyhow!(
                "cannot listen on {address}: {}; choose another `listen`",
                error.kind()
            )
        };
        match address {
            NbdAddress::Unix(path) => {
                let (dead, unfinished) = (
                    dead_socket(path).map_err(cannot)?,
                    endpoint_at(address, None),
                );
                // It is on file first, so that a kill leaves no socket that the next daemon does not know of.
                disk.replace_endpoint(earlier, &unfinished)?;
                dead.inspect(|dead| dead.remove_at(path));
                let bound = bind_unix(path).and_then(|socket| {
                    Ok((socket, FileId::of(path).ok_or(io::ErrorKind::NotFound)?))
                });
                let started = bound.map_err(cannot).and_then(|(socket, file)| {
                    Listener::serve(
                        disk,
                        Listening::Unix(socket.into()),
                        address.clone(),
                        Some(file),
                        Some(&unfinished),
                    )
                });
                started.inspect_err(|_| disk.forget_endpoint(&unfinished))
            }
            NbdAddress::Tcp(address) => {
                let socket = TcpListener::bind(address).map_err(cannot)?;
                let address = NbdAddress::Tcp(socket.local_addr()?);
                Listener::serve(disk, Listening::Tcp(socket), address, None, earlier)
            }
        }
    }

    fn serve(
        disk: &Arc<Disk>,
        listening: Listening,
        address: NbdAddress,
        file: Option<FileId>,
        earlier: Option<&Endpoint>,
    ) -> Result<Listener> {
        let endpoint = endpoint_at(&address, file);
        let (listening, clients) = (Arc::new(listening), Arc::<Clients>::default());
        let shared = (listening.clone(), disk.clone(), clients.clone());
        let thread = spawn_queue("nbd/listen", move || {
            let (listening, disk, clients) = shared;
            loop {
                match listening
                    .accept()
                    .and_then(|socket| admit(socket, &disk, &clients))
                {
                    Err(error) if error.raw_os_error() == Some(libc::EINVAL) => return,
                    Err(_) => std::thread::sleep(Duration::from_millis(10)),
                    Ok(()) => {}
                }
            }
        })?;
        let listener = Listener {
            address,
            endpoint,
            disk: disk.clone(),
            listening,
            clients,
            thread: Mutex::new(Some(thread)),
        };
        let stored = disk.replace_endpoint(earlier, &listener.endpoint);
        stored.inspect_err(|_| drop(listener.remove()))?;
        Ok(listener)
    }
}

fn admit(socket: Socket, disk: &Arc<Disk>, clients: &Clients) -> io::Result<()> {
    let mut clients = clients.lock();
    clients.retain(Client::is_connected);
    if clients.len() < MAX_CLIENTS {
        clients.push(Client::serve(socket, disk, Some(HANDSHAKE_TIMEOUT))?);
    }
    Ok(())
}

impl Path for Listener {
    fn transport(&self) -> &'static str {
        TRANSPORT
    }

    fn address(&self) -> String {
        self.address.to_string()
    }

    fn user(&self) -> Option<String> {
        let connected = self.clients.lock().iter().any(Client::is_connected);
        connected.then(|| format!("a client is connected to {}", self.address))
    }

    fn is_gone(&self) -> bool {
        self.endpoint
            .file
            .is_some_and(|file| !file.is_at(&self.endpoint.address))
    }

    fn give_to(&self, uid: u32) -> Result<()> {
        let path = &self.endpoint.address;
        match self.endpoint.file {
            Some(file) if file.is_at(path) => lchown(path, Some(uid), None)
                .with_context(|| format!("cannot change the owner of {path:?}")),
            _ => Ok(()),
        }
    }

    fn remove(&self) -> Result<()> {
        // While it listens, nobody takes the file for a dead server's and replaces it.
        self.endpoint
            .file
            .inspect(|file| file.remove_at(&self.endpoint.address));
        self.listening.shut_down();
        self.thread.lock().take().map(JoinHandle::join);
        self.clients.lock().clear();
        self.disk.forget_endpoint(&self.endpoint);
        Ok(())
    }
}
