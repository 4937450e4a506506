//! The vectors were computed apart from this code, with Python and OpenSSL, from the layout in docs/storage.md.

use ostler_record::{Checkpoint, Event, Key, Link, Segment};
use serde_json::{Value, from_value};

#[test]
fn the_hashed_and_the_signed_bytes_are_as_documented() {
    let vectors: Value = serde_json::from_str(include_str!("../../../docs/record-vectors.json")).unwrap();
    let listed = vectors["events"].as_array().unwrap();
    let events: Vec<Event> = from_value(vectors["events"].clone()).unwrap();
    for (event, vector) in events.iter().zip(listed) {
        assert_eq!(hex::encode(postcard::to_stdvec(&event.header).unwrap()), vector["header_bytes"]);
    }
    let (first, segment) = (Link::genesis("s1"), Segment::pack(&events));
    assert_eq!(first.to_string(), vectors["first_link"]);
    assert_eq!(segment.unpack().unwrap(), events);
    for segment in [segment.aged().unwrap(), segment] {
        let mut links = Vec::new();
        segment.chain(first, |_, link| links.push(link.to_string())).unwrap();
        assert_eq!(links, listed.iter().map(|vector| vector["link"].as_str().unwrap()).collect::<Vec<_>>());
    }
    let seed = hex::decode(vectors["key_seed"].as_str().unwrap()).unwrap().try_into().unwrap();
    let checkpoint: Checkpoint = from_value(vectors["checkpoint"].clone()).unwrap();
    assert_eq!(Key::from_seed(&seed).sign(&checkpoint).to_json(), vectors["envelope"].to_string());
}
