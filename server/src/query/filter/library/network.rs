//! Kubernetes' IP address and CIDR libraries.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

use super::Library;

pub(super) const FUNCTIONS: Library = functions! {
    "ip(string) IP" => |text: &str| ip(text),
    "isIP(string) bool" => |text: &str| ip(text).is_some(),
    "ip::isCanonical(string) bool" => |text: &str| ip(text)?.to_string() == text,
    "string(IP) string" => |ip: &IpAddr| ip.to_string(),
    "IP.family() int" => |ip: &IpAddr| if ip.is_ipv4() { 4_i64 } else { 6 },
    "IP.isUnspecified() bool" => |ip: &IpAddr| ip.is_unspecified(),
    "IP.isLoopback() bool" => |ip: &IpAddr| ip.is_loopback(),
    "IP.isLinkLocalUnicast() bool" => |ip: &IpAddr| is_link_local_unicast(ip),
    "IP.isLinkLocalMulticast() bool" => |ip: &IpAddr| match ip {
        IpAddr::V4(ip) => ip.octets().starts_with(&[224, 0, 0]),
        IpAddr::V6(ip) => ip.segments()[0] & 0xff0f == 0xff02,
    },
    "IP.isGlobalUnicast() bool" => |ip: &IpAddr| *ip != Ipv4Addr::BROADCAST
        && !(ip.is_unspecified() || ip.is_loopback() || ip.is_multicast())
        && !is_link_local_unicast(ip),
    "cidr(string) CIDR" => |text: &str| cidr(text),
    "isCIDR(string) bool" => |text: &str| cidr(text).is_some(),
    "string(CIDR) string" => |net: &IpNet| net.to_string(),
    "CIDR.containsIP(IP) bool" => |net: &IpNet, ip: &IpAddr| net.contains(ip),
    "CIDR.containsIP(string) bool" => |net: &IpNet, text: &str| net.contains(&ip(text)?),
    "CIDR.containsCIDR(CIDR) bool" => |net: &IpNet, other: &IpNet| net.contains(other),
    "CIDR.containsCIDR(string) bool" => |net: &IpNet, text: &str| net.contains(&cidr(text)?),
    "CIDR.ip() IP" => |net: &IpNet| net.addr(),
    "CIDR.masked() CIDR" => |net: &IpNet| net.trunc(),
    "CIDR.prefixLength() int" => |net: &IpNet| i64::from(net.prefix_len()),
};

/// Kubernetes refuses an IPv4 address that is mapped into IPv6.
fn ip(text: &str) -> Option<IpAddr> {
    text.parse().ok().filter(|ip: &IpAddr| ip.to_canonical() == *ip)
}

/// `IpNet`'s own parser takes leading zeros.
fn cidr(text: &str) -> Option<IpNet> {
    let (address, digits) = text.split_once('/')?;
    let length = digits.parse().ok().filter(|length: &u8| length.to_string() == digits)?;
    IpNet::new(ip(address)?, length).ok()
}

fn is_link_local_unicast(ip: &IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}
