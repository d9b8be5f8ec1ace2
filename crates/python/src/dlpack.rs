//! Hands tensors to torch without a copy, in DLPack's C layout.
#![expect(unsafe_code, reason = "DLPack is a C interface")]

use std::ffi::c_void;
use std::sync::Arc;

use pyo3::prelude::*;
use zellige::{Buffer, DType, Tensor};

use crate::torch::Torch;

const CPU: i32 = 1;
const INT: u8 = 0;
const FLOAT: u8 = 2;
const BOOL: u8 = 6;

/// `DLManagedTensor`, with its nested structs laid flat, and then what it points into.
#[repr(C)]
struct Managed {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Managed),
    owned_elements: Buffer,
    owned_shape: Vec<i64>,
}

unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: `export` made the pointer from a box, and its consumer calls this once.
    drop(unsafe { Box::from_raw(managed) });
}

/// A torch tensor that owns the elements. They are only copied if something else has them too.
pub fn export(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    let dtype = tensor.dtype();
    let owned_shape: Vec<i64> = tensor.shape().iter().map(|&size| size as i64).collect();
    let shared = tensor.buffer().clone();
    drop(tensor);
    let mut owned_elements = Arc::unwrap_or_clone(shared);
    let managed = Box::into_raw(Box::new(Managed {
        data: owned_elements.as_mut_ptr().cast(),
        device_type: CPU,
        device_id: 0,
        rank: owned_shape.len() as i32,
        code: match dtype {
            DType::Bool => BOOL,
            DType::I32 | DType::I64 => INT,
            DType::F16 | DType::F32 | DType::F64 => FLOAT,
        },
        bits: 8 * dtype.size() as u8,
        lanes: 1,
        shape: owned_shape.as_ptr(),
        strides: std::ptr::null(),
        byte_offset: 0,
        context: std::ptr::null_mut(),
        deleter: delete,
        owned_elements,
        owned_shape,
    }));
    // SAFETY: the pointer is valid until torch calls the deleter, and the name is static.
    let capsule = unsafe {
        Bound::from_owned_ptr_or_err(py, pyo3::ffi::PyCapsule_New(managed.cast(), c"dltensor".as_ptr(), None))?
    };
    Torch::get(py)?.from_dlpack.bind(py).call1((capsule,))
}
