"""Recordings of jobs, and what the live release does not cover of them."""

from fastapi import APIRouter

router = APIRouter()
