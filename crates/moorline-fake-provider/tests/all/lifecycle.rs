use std::io::Read;
use std::net::TcpStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use moorline_fake_provider::{FakeProvider, Fault, Gate, Reply, Script, Wire};

use crate::client::*;

fn panic_of(work: impl FnOnce()) -> String {
    let panic = catch_unwind(AssertUnwindSafe(work)).unwrap_err();
    let literal = panic.downcast_ref::<&str>().map(|text| text.to_string());
    literal.or_else(|| panic.downcast_ref::<String>().cloned()).unwrap()
}

/// What has arrived, up to and including `text`.
fn read_through(socket: &mut TcpStream, text: &str) -> Vec<u8> {
    let mut seen = Vec::new();
    while !seen.ends_with(text.as_bytes()) {
        let mut byte = [0];
        socket.read_exact(&mut byte).unwrap();
        seen.extend(byte);
    }
    seen
}

fn assert_silent(socket: &TcpStream) {
    socket.set_nonblocking(true).unwrap();
    assert_eq!(socket.peek(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    socket.set_nonblocking(false).unwrap();
}

#[test]
fn a_gate_holds_replies_again_after_it_is_closed() {
    let fake =
        FakeProvider::start(Script::new().default_reply(Reply::text("ok").gated("g"))).unwrap();
    let gate = fake.gate("g");
    for round in 1..=2 {
        let socket = begin_chat(fake.address());
        gate.reached(round).blocking();
        assert_silent(&socket);
        gate.open();
        gate.close();
        assert!(Answer::read(socket).body.contains("ok"));
    }
}

#[test]
fn a_gate_holds_at_an_event() {
    let fake = FakeProvider::start([Reply::chunks(["one", "two"]).gated_at("g", 2)]).unwrap();
    let mut socket = begin_chat(fake.address());
    let before = read_through(&mut socket, "\n\n\r\n");
    fake.gate("g").reached(1).blocking();
    let text = String::from_utf8_lossy(&before);
    assert!(text.contains("one") && !text.contains("two"), "{text}");
    assert_silent(&socket);
    fake.gate("g").open();
    assert!(Answer::read(before.chain(socket)).body.contains("two"));
}

#[tokio::test]
async fn a_stalled_request_is_visible_and_so_is_its_client_leaving() {
    let fake =
        FakeProvider::start([Reply::stall(), Reply::text("a").with_fault(Fault::StallAfter(1))])
            .unwrap();
    let first = begin_chat(fake.address());
    fake.received(1).await;
    assert_eq!(fake.requests()[0].conversation().user_text(), "hi");
    let mut second = begin_chat(fake.address());
    read_through(&mut second, "\n\n\r\n");
    drop((first, second));
    fake.clients_left(2).await;
}

#[test]
fn a_gate_never_opened_fails_the_test() {
    let builder = FakeProvider::builder().timeout(Duration::from_millis(20));
    let fake = builder.script([Reply::text("a").gated("forgotten")]).start().unwrap();
    assert_eq!(ask(&fake, Wire::Chat).status, 500);
    assert!(panic_of(|| fake.received(2).blocking()).contains("2 model request"));
    assert!(panic_of(|| drop(fake)).contains("forgotten"));
}

#[test]
fn teardown_closes_clients_wakes_handlers_and_raises_their_panic() {
    for asynchronous in [false, true] {
        let slot = Arc::new(OnceLock::<Gate>::new());
        let gate = Arc::clone(&slot);
        let builder = match asynchronous {
            false => FakeProvider::builder().handler(move |_| {
                gate.wait().pass().blocking();
                panic!("woken")
            }),
            true => FakeProvider::builder().async_handler(move |_| {
                let passed = gate.wait().pass();
                async {
                    passed.await;
                    panic!("woken")
                }
            }),
        };
        let fake = builder.start().unwrap();
        let gate = slot.get_or_init(|| fake.gate("g"));
        let mut socket = begin_chat(fake.address());
        gate.reached(1).blocking();
        assert_eq!(panic_of(|| drop(fake)), "woken");
        assert_eq!(socket.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn teardown_stays_quiet_during_another_panic() {
    let message = panic_of(|| {
        let fake = FakeProvider::builder().handler(|_| panic!("second")).start().unwrap();
        assert_eq!(ask(&fake, Wire::Chat).status, 500);
        panic!("first");
    });
    assert_eq!(message, "first");
}

#[test]
fn expectations_are_checked_on_drop() {
    let start = || {
        let builder = FakeProvider::builder().script([Reply::text("a")]).expect_all_replies_used();
        builder
            .expect("greetings", 1..=1, |r| r.conversation().user_text() == "hi")
            .start()
            .unwrap()
    };
    ask(&start(), Wire::Chat);
    let fake = start();
    send(fake.address(), "GET /v1/models", "", "");
    let message = panic_of(|| drop(fake));
    for part in ["1..=1 of greetings, got 0", "unused", "GET /v1/models"] {
        assert!(message.contains(part), "{message}");
    }
}

#[test]
fn requests_that_cannot_be_read_are_answered() {
    let hasty = FakeProvider::builder().request_timeout(Duration::from_millis(20)).start().unwrap();
    let incomplete = "POST /v1/messages HTTP/1.1\r\ncontent-length: 9\r\n\r\n{";
    assert_eq!(Answer::read(connect(hasty.address(), incomplete)).status, 408);
    let fake = FakeProvider::start([]).unwrap();
    let huge = "POST /v1/messages HTTP/1.1\r\ncontent-length: 134217729\r\n\r\n";
    assert_eq!(Answer::read(connect(fake.address(), huge)).status, 413);
    assert_eq!(Answer::read(connect(fake.address(), "\u{1} nonsense\r\n\r\n")).status, 400);
}

#[test]
fn recording_keeps_headers_forms_and_chunked_bodies_and_counts_what_it_drops() {
    let fake = FakeProvider::builder().keep_requests(2).start().unwrap();
    send(fake.address(), "GET /dropped", "", "");
    let chunked = "POST /a?b=1 HTTP/1.1\r\nX-Twice: 1\r\nX-Twice: 2\r\nTransfer-Encoding: chunked\r\n\r\n\
        2\r\nx=\r\n1\r\n1\r\n0\r\n\r\nGET /b HTTP/1.1\r\nconnection: close\r\n\r\n";
    Answer::read(connect(fake.address(), chunked));
    let listed = send(fake.address(), "GET /__fake/requests", "", "").json();
    let [form, bare] = listed["requests"].as_array().unwrap().as_slice() else {
        panic!("{listed}")
    };
    assert_eq!([&form["path"], &form["query"], &form["body"]], ["/a", "b=1", "x=1"]);
    assert_eq!(form["headers"]["x-twice"], "1, 2");
    assert!(bare["body"].is_null());
    assert_eq!((listed["dropped"].as_u64(), fake.dropped_requests()), (Some(1), 1));
}
