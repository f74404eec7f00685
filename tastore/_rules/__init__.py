"""What a TensorArray allows: TensorFlow's rules, as checks on entries and shapes. No files here.

Each check takes `where`, the array's name in messages, and changes nothing.
"""
