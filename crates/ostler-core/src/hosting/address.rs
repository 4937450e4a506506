//! Which addresses a user may have the server call.

use std::net::{IpAddr, Ipv4Addr};

/// From IANA's registry of special-purpose addresses, with multicast and what is reserved.
const SPECIAL_V4: [([u8; 4], u32); 15] = [
    ([0, 0, 0, 0], 8),
    ([10, 0, 0, 0], 8),
    ([100, 64, 0, 0], 10),
    ([127, 0, 0, 0], 8),
    // Azure's host agent.
    ([168, 63, 129, 16], 32),
    ([169, 254, 0, 0], 16),
    ([172, 16, 0, 0], 12),
    ([192, 0, 0, 0], 24),
    ([192, 0, 2, 0], 24),
    ([192, 88, 99, 0], 24),
    ([192, 168, 0, 0], 16),
    ([198, 18, 0, 0], 15),
    ([198, 51, 100, 0], 24),
    ([203, 0, 113, 0], 24),
    ([224, 0, 0, 0], 3),
];

pub fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => {
            SPECIAL_V4.iter().all(|(start, bits)| (address.to_bits() ^ u32::from_be_bytes(*start)) >> (32 - bits) != 0)
        }
        IpAddr::V6(address) => match address.segments() {
            // NAT64 leads to the address in the last 32 bits.
            [0x64, 0xff9b, 0, 0, 0, 0, ..] => is_public(Ipv4Addr::from_bits(address.to_bits() as u32).into()),
            // Teredo and other protocols, documentation, and 6to4.
            [0x2001, 0..0x200 | 0xdb8, ..] | [0x3fff, 0..0x1000, ..] | [0x2002, ..] => false,
            [first, ..] => (0x2000..0x4000).contains(&first),
        },
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_addresses_of_the_open_internet_are_public() {
        let private = "0.0.0.0 10.255.255.255 100.64.0.1 127.8.8.8 169.254.169.254 172.16.0.0 172.31.255.255 192.168.1.1 \
                       198.19.0.1 224.0.0.1 255.255.255.255 :: ::1 ::ffff:127.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 \
                       64:ff9b:1::1 2001::1 2002:7f00:1:: fd00:ec2::254 fe80::1 ff02::1";
        let public = "1.1.1.1 11.0.0.0 100.128.0.0 172.15.255.255 172.32.0.0 223.255.255.255 ::ffff:8.8.8.8 64:ff9b::8.8.8.8 2606:4700::1";
        for (addresses, expected) in [(private, false), (public, true)] {
            addresses
                .split_whitespace()
                .for_each(|text| assert_eq!(super::is_public(text.parse().unwrap()), expected, "{text}"));
        }
    }
}
