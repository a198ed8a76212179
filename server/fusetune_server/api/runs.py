"""Runs, and retracting them."""

from fastapi import APIRouter

router = APIRouter()
