//! Messages on sockets. Whatever decodes must encode to something that decodes to the same.

use std::fmt::Debug;

use bytes::BytesMut;
use multitrans_protocol::control::{self, Hello, Welcome};
use multitrans_protocol::link::{Order, Report};
use multitrans_protocol::remote::Message;
use multitrans_protocol::syncpoint::{self, Answer, Call};
use serde::Serialize;
use serde::de::DeserializeOwned;

fn survives<T: Serialize + DeserializeOwned + PartialEq + Debug>(body: &[u8]) -> usize {
    let Ok(message) = control::decode_body::<T>(body) else {
        return 0;
    };
    assert_eq!(control::decode(&control::encode(&message)), Ok(message));
    1
}

/// The scheduler's socket, the queue's calls, and a shell's link.
pub fn control(input: &[u8]) -> usize {
    let framed = control::decode::<Hello>(input).is_ok()
        | syncpoint::read_frame::<Call>(&mut &*input).is_ok();
    let bodies = [
        survives::<Hello>,
        survives::<multitrans_protocol::Result<Welcome>>,
        survives::<Call>,
        survives::<Answer>,
        survives::<Order>,
        survives::<Report>,
    ];
    usize::from(framed) + bodies.iter().map(|check| check(input)).sum::<usize>()
}

/// The stream between a relay and a gateway.
pub fn remote(input: &[u8]) -> usize {
    let (mut stream, mut count) = (BytesMut::from(input), 0);
    let again = |message: &Message| {
        let mut encoded = BytesMut::new();
        message.encode(&mut encoded);
        Message::decode(&mut encoded).unwrap().unwrap()
    };
    while let Ok(Some(message)) = Message::decode(&mut stream) {
        // The first trip may shorten a text that is over its limit.
        let once = again(&message);
        assert_eq!(again(&once), once);
        assert!(once == message || matches!(message, Message::End(..)));
        count += 1;
    }
    count
}
