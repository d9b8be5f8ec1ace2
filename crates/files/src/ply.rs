//! The vertices of a PLY file, as a point cloud.

use ply_rs_bw::parser::{Parser, Reader};
use ply_rs_bw::ply::{ElementDef, Property, PropertyAccess, PropertyAccessResult, PropertyType, ScalarType};
use zellige_graph::Tensor;

use crate::Cause;
use crate::error::check_claim;

pub const MAGICS: [&[u8]; 2] = [b"ply\n", b"ply\r"];

const AXES: [&str; 3] = ["x", "y", "z"];

struct Point([f64; 3]);

impl PropertyAccess for Point {
    fn new() -> Self {
        Self([0.0; 3])
    }

    fn set_property(&mut self, name: &str, property: Property) -> PropertyAccessResult {
        let Some(axis) = AXES.iter().position(|&axis| axis == name) else {
            return PropertyAccessResult::Ignored;
        };
        self.0[axis] = match property {
            Property::Char(value) => value.into(),
            Property::UChar(value) => value.into(),
            Property::Short(value) => value.into(),
            Property::UShort(value) => value.into(),
            Property::Int(value) => value.into(),
            Property::UInt(value) => value.into(),
            Property::Float(value) => value.into(),
            Property::Double(value) => value,
            _ => return PropertyAccessResult::UnsupportedType,
        };
        PropertyAccessResult::Set
    }
}

/// Gives `[points, 3]`. Elements after the vertices, such as faces, are not looked at.
pub fn read(bytes: &[u8]) -> Result<Tensor, Cause> {
    let mut reader = Reader::new(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes));
    let parser = Parser::<Point>::new();
    let header = parser.read_header(&mut reader).map_err(Cause::damaged)?;
    for element in header.elements.values() {
        // In every encoding a property takes at least a byte.
        let least = element.count.saturating_mul(element.properties.len().max(1));
        check_claim(least as u64, reader.get_ref().len() as u64)?;
        let points = parser
            .read_payload_for_element(&mut reader, element, &header)
            .map_err(Cause::damaged)?;
        if element.name == "vertex" {
            let (shape, coordinate) = ([points.len(), 3], |position: usize| {
                points[position / 3].0[position % 3]
            });
            return Ok(if needs_f64(element)? {
                Tensor::from_fn(&shape, coordinate)
            } else {
                Tensor::from_fn(&shape, |position| coordinate(position) as f32)
            });
        }
    }
    Err(Cause::Unexpected("there is no element named vertex".into()))
}

/// Whether some coordinate has a type that f32 cannot hold exactly.
fn needs_f64(vertex: &ElementDef) -> Result<bool, Cause> {
    AXES.iter().try_fold(false, |wide, &axis| {
        match vertex.properties.get(axis).map(|property| &property.data_type) {
            Some(PropertyType::Scalar(ScalarType::Double | ScalarType::Int | ScalarType::UInt)) => Ok(true),
            Some(_) => Ok(wide),
            None => Err(Cause::Unexpected(format!("the vertices have no property {axis}"))),
        }
    })
}
