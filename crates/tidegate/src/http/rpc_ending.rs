//! Whether an RPC succeeded. Its response is an HTTP 200 either way, and may tell only at its end.

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use http::{HeaderMap, StatusCode, header::CONTENT_TYPE, response};
use http_body::Frame;
use serde_json::Value;

use crate::request::starts_with;

/// The flag of the message that holds gRPC-Web's trailers.
const WEB_TRAILERS: u8 = 0x80;
/// The flag of the last message of a Connect stream.
pub(super) const END_OF_STREAM: u8 = 2;
/// A last message that is longer is not read, and counts as a failure.
const LONGEST_ENDING: usize = 64 << 10;

/// What `grpc-status` says, if it is among `headers`.
pub(super) fn grpc_succeeded(headers: &HeaderMap) -> Option<bool> {
    headers.get("grpc-status").map(|code| code == "0")
}

#[derive(Clone, Copy)]
enum Protocol {
    Grpc,
    GrpcWeb,
    /// gRPC-Web in Base64.
    GrpcWebText,
    ConnectStream,
}

/// Follows a response's body up to the status that ends it.
pub(super) struct RpcEnding {
    protocol: Protocol,
    /// Base64 that falls short of a group of four.
    undecoded: Vec<u8>,
    /// The start of the current message: its flags and length, and for the last one its content.
    message: Vec<u8>,
    /// What is left of a message that is not the last.
    to_skip: usize,
}

impl RpcEnding {
    /// `None` unless `response` is an RPC's whose status is still to come.
    pub(super) fn of(response: &response::Parts) -> Option<Self> {
        let content_type = response.headers.get(CONTENT_TYPE)?;
        let protocols = [
            ("application/grpc-web-text", Protocol::GrpcWebText),
            ("application/grpc-web", Protocol::GrpcWeb),
            ("application/grpc", Protocol::Grpc),
            ("application/connect+", Protocol::ConnectStream),
        ];
        let (_, protocol) =
            protocols.into_iter().find(|(start, _)| starts_with(content_type, start))?;
        let is_pending =
            response.status == StatusCode::OK && grpc_succeeded(&response.headers).is_none();
        is_pending.then(|| Self {
            protocol,
            undecoded: Vec::new(),
            message: Vec::new(),
            to_skip: 0,
        })
    }

    /// Whether the call succeeded, once `frame` has told.
    pub(super) fn read(&mut self, frame: &Frame<Bytes>) -> Option<bool> {
        let Some(data) = frame.data_ref() else { return grpc_succeeded(frame.trailers_ref()?) };
        match self.protocol {
            Protocol::Grpc => None,
            Protocol::GrpcWeb | Protocol::ConnectStream => self.read_messages(data),
            // Each message may be padded, so the groups are decoded one by one.
            Protocol::GrpcWebText => data.iter().find_map(|&byte| {
                self.undecoded.push(byte);
                let (group, mut decoded) = (*self.undecoded.first_chunk::<4>()?, [0; 3]);
                self.undecoded.clear();
                let length = STANDARD.decode_slice(group, &mut decoded);
                length.map_or(Some(false), |length| self.read_messages(&decoded[..length]))
            }),
        }
    }

    fn read_messages(&mut self, mut data: &[u8]) -> Option<bool> {
        loop {
            let skipped = self.to_skip.min(data.len());
            self.to_skip -= skipped;
            data = &data[skipped..];
            self.message.push(*data.split_off_first()?);
            let Some((&[flags, length @ ..], content)) = self.message.split_first_chunk::<5>()
            else {
                continue;
            };
            let length = u32::from_be_bytes(length) as usize;
            if flags & (WEB_TRAILERS | END_OF_STREAM) == 0 {
                self.to_skip = length;
                self.message.clear();
            } else if length > LONGEST_ENDING {
                return Some(false);
            } else if content.len() == length {
                return Some(is_success(flags, content));
            }
        }
    }
}

/// Reads the last message. A compressed one has a further flag, and so counts as a failure.
fn is_success(flags: u8, content: &[u8]) -> bool {
    match flags {
        WEB_TRAILERS => String::from_utf8_lossy(content).lines().any(|line| {
            let is_ok = |(name, code): (&str, &str)| {
                name.eq_ignore_ascii_case("grpc-status") && code.trim() == "0"
            };
            line.split_once(':').is_some_and(is_ok)
        }),
        END_OF_STREAM => {
            serde_json::from_slice(content).is_ok_and(|end: Value| end["error"].is_null())
        }
        _ => false,
    }
}
