//! A network of 1 ms round trips, on loopback. It uses threads, since tokio's timer is too coarse.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use crate::Result;

/// All of it is added on the way to the server, which takes one timer instead of two.
const ROUND_TRIP: Duration = Duration::from_millis(1);

/// Starts a slow link to the loopback `port` that `url` names, and returns the URL through it.
pub fn far(url: &str, port: u16) -> Result<String> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let url = url.replace(
        &format!("127.0.0.1:{port}"),
        &listener.local_addr()?.to_string(),
    );
    thread::spawn(move || {
        // A connection that fails shows as an error in its contender.
        listener
            .incoming()
            .flatten()
            .for_each(|client| drop(connect(client, port)));
    });
    Ok(url)
}

fn connect(mut client: TcpStream, port: u16) -> io::Result<()> {
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut from_client, mut to_server) = (client.try_clone()?, server.try_clone()?);
    let (departures, arrivals) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from_client.read(&mut buffer)
            && departures
                .send((Instant::now() + ROUND_TRIP, buffer[..length].to_vec()))
                .is_ok()
        {}
    });
    thread::spawn(move || {
        let delivered = arrivals.iter().try_for_each(|(due, bytes)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to_server.write_all(&bytes)
        });
        to_server.shutdown(Shutdown::Both).and(delivered)
    });
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = server.read(&mut buffer)
            && client.write_all(&buffer[..length]).is_ok()
        {}
        client.shutdown(Shutdown::Both)
    });
    Ok(())
}
