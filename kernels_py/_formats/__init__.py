"""A module per checkpoint layout (docs/format.md): its checks, its packing, and its weights in float32."""
