//! `/metrics` and `/healthz`.
//!
//! They run on a thread of their own and ask the monitor over its socket like any other client. So
//! a slow scraper delays no grant, and a healthy answer proves that the monitor answers. Whoever can
//! reach the port gets a bounded number of descriptors and bytes, for a bounded time.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::sync::{Mutex, OwnedMutexGuard, watch};
use tokio::task::JoinHandle;

use super::metrics;
use crate::api::{Connection, Request};

/// One more closes the oldest, so idle connections cannot keep a probe out.
const MOST_CONNECTIONS: usize = 64;
/// For one request and its answer, after which the connection closes anyway.
const TIME_LIMIT: Duration = Duration::from_secs(30);
const HEADER_BYTES: usize = 16 << 10;

type Reply = (StatusCode, String);

pub fn bind(address: SocketAddr) -> Result<TcpListener> {
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Serves until the program ends, with what the monitor at `socket` shows this process.
pub fn spawn(
    listener: TcpListener,
    socket: &Path,
    options: watch::Receiver<metrics::Options>,
) -> Result<()> {
    let (for_metrics, for_health) = (socket.to_owned(), socket.to_owned());
    let pages = Pages {
        metrics: Page::new(move || {
            let asked = Instant::now();
            let document = Connection::open(&for_metrics)?.document(&Request::Scrape)?;
            let options = options.borrow().clone();
            Ok(metrics::render(&document, asked.elapsed(), &options)?)
        }),
        health: Page::new(move || {
            Connection::open(&for_health)?.document(&Request::Node).map(|_| "ok\n".into())
        }),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = {
        let _entered = runtime.enter();
        tokio::net::TcpListener::from_std(listener)?
    };
    let thread = std::thread::Builder::new().name("http".into());
    thread.spawn(move || runtime.block_on(accept(listener, Arc::new(pages))))?;
    Ok(())
}

async fn accept(listener: tokio::net::TcpListener, pages: Arc<Pages>) {
    let mut open: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely, and a retry at once would spin.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        if open.len() >= MOST_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
            let _ = oldest.await;
        }
        open.push_back(tokio::spawn(converse(stream, pages.clone())));
    }
}

async fn converse(stream: tokio::net::TcpStream, pages: Arc<Pages>) {
    let service = service_fn(|request: hyper::Request<_>| {
        let pages = pages.clone();
        async move {
            let (status, body) = pages.reply(request.method(), request.uri().path()).await;
            let mut response = Response::new(body);
            *response.status_mut() = status;
            let kind = header::HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
            response.headers_mut().insert(header::CONTENT_TYPE, kind);
            Ok::<_, Infallible>(response)
        }
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(HEADER_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    let _ = tokio::time::timeout(TIME_LIMIT, connection).await;
}

struct Pages {
    metrics: Page,
    health: Page,
}

impl Pages {
    async fn reply(&self, method: &Method, path: &str) -> Reply {
        match (method, path) {
            (&Method::GET | &Method::HEAD, "/metrics") => self.metrics.get().await,
            (&Method::GET | &Method::HEAD, "/healthz") => self.health.get().await,
            (_, "/metrics" | "/healthz") => (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into()),
            _ => (StatusCode::NOT_FOUND, "memwarden serves /metrics and /healthz\n".into()),
        }
    }
}

/// Asks the monitor one question at a time, however many callers there are. Those who wait share
/// the next answer, so none is older than its request.
struct Page(Arc<Mutex<Maker>>);

struct Maker {
    make: Box<dyn Fn() -> Result<String> + Send>,
    /// With the time at which its making began.
    last: Option<(Instant, Reply)>,
}

impl Page {
    fn new(make: impl Fn() -> Result<String> + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(Maker { make: Box::new(make), last: None })))
    }

    async fn get(&self) -> Reply {
        let asked = Instant::now();
        let mut maker = self.0.clone().lock_owned().await;
        if let Some((_, reply)) = maker.last.as_ref().filter(|(begun, _)| *begun > asked) {
            return reply.clone();
        }
        // The lock goes with the work, which goes on if this caller hangs up.
        let work = tokio::task::spawn_blocking(move || {
            let begun = Instant::now();
            let reply = match (maker.make)() {
                Ok(body) => (StatusCode::OK, body),
                Err(cause) => (StatusCode::SERVICE_UNAVAILABLE, format!("{cause:#}\n")),
            };
            // Each caller who waits holds the lock's `Arc`, as do the page and this work.
            let is_awaited = Arc::strong_count(OwnedMutexGuard::mutex(&maker)) > 2;
            maker.last = is_awaited.then(|| (begun, reply.clone()));
            reply
        });
        work.await.unwrap_or_else(|cause| (StatusCode::INTERNAL_SERVER_ERROR, format!("{cause}\n")))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    #[tokio::test]
    async fn callers_who_wait_share_one_answer_and_a_later_one_gets_its_own() {
        let (release, released) = std::sync::mpsc::channel();
        let count = AtomicU32::new(0);
        let page = Page::new(move || {
            let _ = released.recv();
            Ok(count.fetch_add(1, Ordering::Relaxed).to_string())
        });
        // The first answer is held back until all four have asked.
        let (_, second, third, fourth, ()) =
            tokio::join!(page.get(), page.get(), page.get(), page.get(), async {
                release.send(()).unwrap();
                drop(release);
            });
        assert!(second == third && third == fourth, "{second:?} {third:?} {fourth:?}");
        assert_ne!(page.get().await, fourth);
    }
}
